"""`perdure secure`, `perdure init` and `make up`, as a deployment meets them over time."""

import io
import os
import shutil
import stat
import subprocess
import sys
from zipfile import ZipFile

import nkeys
import pytest

from operations.conftest import resolved, variables
from operations.test_authentication import new_key, serving, waiting
from perdure import Agent, App, File
from perdure.hosting.serving import build_service
from perdure.local import own_wheel
from perdure.testing import ScriptedModel
from perdure_shared.jetstream.host import Host
from perdure_shared.limits import MIB
from rig.processes import ROOT, perdure
from rig.waiting import reaches, refused

NEEDS_A_VARIABLE = """
import os
from perdure import App, NatsSubject
app = App(channels={"ops": NatsSubject(os.environ["OPS_SUBJECT"])}, scopes={"ana": set(), "acme:bob": set()})
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def secrets(composed):
    return composed.folder / "deploy" / "secrets"


async def test_removing_an_nkey_sender_makes_compose_start_nats_again_and_brings_no_password_back(composed, secrets):
    await composed.secure("--sender", "ana")
    await composed.secure("--sender", f"ana={new_key(nkeys.PREFIX_BYTE_USER)[0].public_key.decode()}")
    before = resolved(composed.folder)["nats"]
    await composed.secure()
    assert resolved(composed.folder)["nats"] == before

    (secrets / "ana.nkey").unlink()
    await composed.secure()

    assert resolved(composed.folder)["nats"] != before and "ana" not in (secrets / "auth.conf").read_text()


async def test_the_console_has_one_port_unless_a_range_is_asked_for(composed, monkeypatch):
    await composed.secure()
    ports = [resolved(composed.folder)["console"]["ports"][0]["published"]]
    monkeypatch.setenv("PERDURE_CONSOLE_PORTS", "8080-8089")

    assert [*ports, resolved(composed.folder)["console"]["ports"][0]["published"]] == ["8080", "8080-8089"]


async def test_the_app_is_imported_with_its_dotenv_and_a_failure_changes_nothing(composed, secrets):
    (composed.folder / "app.py").write_text(NEEDS_A_VARIABLE)
    failed = await perdure("secure", "app.py:app", cwd=composed.folder)
    assert "OPS_SUBJECT" in failed.err and not secrets.exists()
    (composed.folder / ".env").write_bytes('export OPS_SUBJECT="shop.ops"\r\n'.encode("utf-8-sig"))

    await composed.secure("app.py:app")
    before = contents(secrets)
    (composed.folder / ".env").unlink()
    mistakes = [["app.py:app"], ["--sender", "new", "--sender", "not one"]]

    assert [(await perdure("secure", *it, cwd=composed.folder)).status for it in mistakes] == [1, 1]
    await composed.secure()  # which knows no app, and so leaves its channels alone
    assert contents(secrets) == before and b"shop.ops" in before["auth.conf"] and "ana.env" in before


def test_make_up_stops_if_the_app_does_not_import_and_adds_the_apps_own_services(tmp_path):
    for name, line in (("perdure", 'echo "$@" >>calls; test -z "$BROKEN"'), ("docker", 'echo "$@" >>calls')):
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    def up(broken):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "BROKEN": broken}
        argv = ["make", "-f", ROOT / "Makefile", "-o", ".venv/.installed", "up", f"BIN={tmp_path}"]
        return subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True).returncode

    assert (up("yes"), up("")) == (2, 0)
    (tmp_path / "compose.override.yaml").touch()
    assert up("") == 0
    assert (tmp_path / "calls").read_text().splitlines() == [
        *["secure examples/refunds/app.py:app"] * 2,
        "compose -f compose.yaml -f examples/refunds/compose.extra.yaml up --build --wait",
        "secure examples/refunds/app.py:app",
        "compose -f compose.yaml -f examples/refunds/compose.extra.yaml -f compose.override.yaml up --build --wait",
    ]


async def test_a_file_written_by_hand_keeps_its_password(composed, secrets):
    await composed.secure()
    by_hand = '# mine\nexport PERDURE_NATS_PASSWORD=\'7 "horses" $HOME; é\'\nPERDURE_SENDER="ana"\n'
    (secrets / "ana.env").write_text(by_hand)
    (secrets / "bob.env").write_text("export NOTE=kept")

    await composed.secure()
    composed.services["nats"] = resolved(composed.folder)["nats"] | {"volumes": composed.services["nats"]["volumes"]}
    await composed.start_nats()

    assert (secrets / "ana.env").read_text() == by_hand and "export NOTE=kept\n" in (secrets / "bob.env").read_text()
    async with composed.admin("ana"), composed.admin("bob") as bob:
        assert bob.connection.is_up


async def test_a_new_deployment_is_encrypted_and_opens_only_with_its_key(composed, secrets):
    said = (await perdure("secure", cwd=composed.folder)).out
    key = (secrets / "jetstream.key").read_text()
    server = await composed.start_nats()
    async with serving(composed.settings_of("_workflow")), composed.client("local") as client:
        await reaches(await client.start(waiting, id="r", metadata={"customer": "JANE DOE"}), "waiting")
    await server.stop(grace=30)
    stored = b"".join(it.read_bytes() for it in (composed.folder / "nats" / "var").rglob("*") if it.is_file())
    assert stored and b"JANE DOE" not in stored
    assert "jetstream.key" in said and key.strip() not in said

    (secrets / "jetstream.key").unlink()
    (secrets / "auth.conf").unlink()
    assert "put your copy back" in (await perdure("secure", cwd=composed.folder)).err
    (secrets / "jetstream.key").write_text("another")
    assert "not the key that the store has" in (await perdure("secure", cwd=composed.folder)).err
    shutil.rmtree(secrets)
    await composed.secure()  # with a new key, under which the server would delete the streams
    await refused(composed.start_nats(), "unavailable", "encrypted with another key")
    mark = (composed.folder / "nats/var/tmp/jetstream-key.sha256").rename(composed.folder / "mark")
    await refused(composed.start_nats(), "unavailable", "sha256 is missing")
    mark.rename(composed.folder / "nats/var/tmp/jetstream-key.sha256")

    (secrets / "jetstream.key").write_text(key)
    (secrets / "nats.env").unlink()
    await composed.secure()
    await composed.start_nats()
    async with serving(composed.settings_of("_workflow")), composed.client("local") as client:
        assert (await client.get_run(waiting, "r").status()).metadata == {"customer": "JANE DOE"}


async def test_a_deployment_that_began_without_a_key_gets_none(composed, secrets):
    secrets.mkdir()
    (secrets / "auth.conf").write_text("# As release 0.1 wrote it.\n")

    await composed.secure()
    server = await composed.start_nats()

    assert not (secrets / "jetstream.key").exists() and not any("Encryption" in line for line in server.lines)
    assert variables(secrets / "nats.env")["JETSTREAM_KEY"] == '""'

    async with serving(composed.settings_of("_workflow")):
        shutil.rmtree(secrets)
    await server.stop(grace=30)
    await composed.secure()
    await refused(composed.start_nats(), "unavailable", "not encrypted")
    (secrets / "jetstream.key").write_text("")
    (secrets / "nats.env").unlink()
    await composed.secure()
    await composed.start_nats()
    async with composed.admin() as admin:
        assert await admin.log_info()


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("bob.nkey", "SU" + "A" * 56, "must hold a user's public NKey"),
        ("admin.nkey", "U" + "A" * 55, "not named after a sender"),
        ("ana.removed.env", "PERDURE_NATS_PASSWORD=old", "not named after a sender"),
        ("eve.env", "PERDURE_NATS_PASSWORD=old", "would still let it in"),
    ],
)
async def test_a_stray_file_is_refused_and_changes_nothing(composed, secrets, name, content, says):
    await composed.secure("--sender", f"eve=U{'A' * 55}")
    (secrets / "eve.nkey").unlink()
    (secrets / name).write_text(content)
    before = contents(secrets)

    assert says in (await perdure("secure", cwd=composed.folder)).err and contents(secrets) == before


async def test_new_passwords_for_all_services_keep_the_namespace(composed, secrets):
    await perdure("secure", cwd=composed.folder, env={"PERDURE_NAMESPACE": "shop"})
    for path in secrets.glob("_*.env"):
        path.unlink()

    await composed.secure()

    assert variables(secrets / "_agent.env")["PERDURE_NAMESPACE"] == "shop"


async def test_its_permissions_are_enough_in_an_account_that_requires_sizes(composed, secrets):
    await composed.secure()
    config = (secrets / "auth.conf").read_text()
    (secrets / "auth.conf").write_text(config.replace(": enabled", " {max_file: 1GB, max_bytes_required: true}"))
    await composed.start_nats()

    async with serving(composed.settings_of("_workflow")), composed.admin() as admin:
        assert (await admin.log_info())["config"]["max_bytes"] > 0


def test_the_wheel_of_a_checkout_has_all_that_ships_and_no_secret_that_lies_there(tmp_path, monkeypatch):
    for name in ("deploy", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("secrets", "node_modules"))
    for name in ("deploy/server.key", "deploy/prod/admin.env", "examples/refunds/prod.env", "examples/refunds/.env"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("SECRET")
    monkeypatch.setattr(own_wheel, "package_data", lambda it: tmp_path / it if (tmp_path / it).exists() else ROOT / it)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)

    with ZipFile(io.BytesIO(own_wheel.own_wheel()[1])) as ours, ZipFile(next(tmp_path.glob("*.whl"))) as built:
        assert set(ours.namelist()) == set(built.namelist())


async def test_a_sender_may_send_a_file_that_is_larger_than_a_message(composed):
    await composed.secure("--sender", "ana")
    await composed.start_nats()
    model = ScriptedModel(lambda request: str(len(request.messages[0]["content"][0]["source"]["data"])))
    app = App(agents=[Agent("a", model=model)])
    agent = Host("agent", composed.settings_of("_agent"), lambda it: build_service("agent", app, it), lambda: None)

    async with agent.running(), composed.client("ana") as ana, composed.admin() as admin:
        result = await ana.conversation("a").run_turn(File(b"%PDF-".ljust(30 * MIB)))

        assert result.output == str(40 * MIB) and not await admin.world.commands.subjects("perdure.cmd.*._upload.>")


async def test_what_init_writes_can_be_read_by_containers_and_builds_with_nothing_of_this_machine(tmp_path):
    subprocess.run([sys.executable, "-m", "perdure", "init", "shop"], cwd=tmp_path, umask=0o027, check=True)
    shop = (tmp_path / "shop").rename(tmp_path / "moved")
    assert all(path.stat().st_mode & stat.S_IROTH for path in (shop / "deploy").glob("*.*"))
    (shop / "deploy" / "nats.conf").chmod(0o640)  # as a clone of the project under that umask has it

    await perdure("secure", "app.py:app", cwd=shop)

    build, image = resolved(shop)["workflow"]["build"], shop / "deploy" / "image"
    assert (build["context"], build["additional_contexts"]["app"]) == (str(image), str(shop))
    assert (shop / "deploy" / "nats.conf").stat().st_mode & stat.S_IROTH
    dockerfile = (image / "Dockerfile").read_text().splitlines()
    assert [line for line in dockerfile if line.startswith("COPY")] == [
        "COPY . .",
        "COPY --from=app --chown=perdure . .",
    ]
    install = next(line for line in dockerfile if line.startswith("RUN pip")).removeprefix("RUN ").rstrip("\\")
    offline = f"{sys.executable} -m {install} --no-deps --no-index --target {tmp_path}/site"
    subprocess.run(offline, shell=True, cwd=image, check=True, capture_output=True)
    env = {"PYTHONPATH": str(tmp_path / "site")}
    where = [sys.executable, "-c", "import perdure, perdure_console; print(perdure.__file__, perdure_console.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, env=env, text=True).count(str(tmp_path / "site")) == 2
    assert (await perdure("init", "again", env=env, cwd=tmp_path)).status == 0
    assert contents(tmp_path / "again" / "deploy" / "image").keys() == contents(image).keys()
    assert list((tmp_path / "site").rglob("parts/cards.html")) and not list((tmp_path / "site").rglob("secrets"))
