from datetime import timedelta

import pytest

from perdure_shared.domain.address import escape, unescape
from perdure_shared.errors import Refusal
from perdure_shared.settings import Settings
from perdure_shared.values.durations import seconds
from perdure_shared.values.json import parse, to_json


@pytest.mark.parametrize(
    ("duration", "expected"),
    [
        ("3 days", 259_200),
        ("90s", 90),
        ("1h 30m", 5400),
        ("1h30m", 5400),
        (" 1 Hour, and 30 minutes ", 5400),
        ("1.5 weeks", 907_200),
        ("250ms", 0.25),
        ("10", 10),
        (2, 2),
        (timedelta(minutes=1), 60),
    ],
)
def test_durations(duration, expected):
    assert seconds(duration) == expected


@pytest.mark.parametrize(
    "duration", ["", "soon", "3 months", "-1s", "1,5h", "1h x", -1, float("nan"), 1e99, True, None]
)
def test_a_bad_duration_names_its_field(duration):
    with pytest.raises(Refusal, match=r"^timeout: "):
        seconds(duration, "timeout")


@pytest.mark.parametrize("text", ["a.b", "a b", "*", ">", "é", "%41", "~", "a\r\nb", "😀", "%"])
def test_any_text_becomes_one_token_and_comes_back(text):
    token = escape(text)

    assert token.isascii() and not set(token) & set(".*> \r\n")
    assert unescape(token) == text


def test_an_escaped_underscore_does_not_pass_for_a_service():
    assert unescape("%5Fnotifier") == "%5Fnotifier"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_reads_the_same_however_it_was_saved(encoding):
    assert parse('{\r\n\t"a": "é"\r\n}\r\n'.encode(encoding), "input") == {"a": "é"}


@pytest.mark.parametrize("value", [float("nan"), "\ud800", object(), {"a": {1, object()}}])
def test_what_json_cannot_hold_is_refused_by_name(value):
    with pytest.raises(Refusal, match=r"^the result "):
        to_json(value, "the result")


def test_a_bad_setting_names_its_variable(monkeypatch):
    monkeypatch.setenv("PERDURE_LEASE", "soon")

    with pytest.raises(Refusal, match="PERDURE_LEASE: 'soon' is not a duration"):
        Settings.load()


def test_a_password_in_the_url_is_not_printed():
    settings = Settings(nats_url="nats://ana:s3@cret@a:1, tls://token@b:2")

    assert settings.printable_url == "nats://a:1,tls://b:2"
    assert "cret" not in repr(settings)
