"""What an operator sees of a limit."""

import re

from limits.test_steps_and_runs import posting
from limits.vendor import Vendor
from perdure import Limit
from rig.processes import perdure
from rig.waiting import reaches


async def test_use_and_queue_show_in_the_list_the_metrics_the_overview_and_the_timeline(unstarted, rig):
    unstarted.shop.app = lambda: posting(Vendor(600), Limit("vendor", at_once=1, rate="500/15min").of("<eu>"))
    ops = (await unstarted.start()).http("ops")
    await rig.client.start("post", "a")
    await rig.bare.sees("workflow.>", "step_started")
    await reaches(await rig.client.start("post", "b", id="b"), "waiting")
    env = {"PERDURE_NATS_URL": rig.url, "PERDURE_NAMESPACE": rig.namespace}

    assert " ".join((await perdure("limits", env=env)).out.splitlines()[1].split()[:8]) == (
        "vendor of <eu> 1 of 1 500/15min 1"
    )
    assert "step 'post' waits for the limit 'vendor' of '<eu>'" in (await perdure("show", "post", "b", env=env)).out
    (listed,) = (await ops.get("/api/limits")).json()["items"]
    assert (listed["key"], listed["in_use"], listed["waiting"]) == ("<eu>", 1, 1)
    metrics = (await ops.get("/metrics")).text
    assert 'perdure_limit_waiting{limit="vendor"} 1.0' in metrics
    assert 'perdure_limit_in_use{limit="vendor"} 1.0' in metrics
    assert float(metrics.partition('perdure_limit_wait_seconds{limit="vendor"}')[2].split()[0]) > 0
    assert "vendor of <bdi>&lt;eu&gt;</bdi>" in (await ops.get("/overview")).text
    run = (await ops.get("/runs/post/b")).text
    queue = (await ops.get(re.search(r'href="(/limits/[^"]+)"', run)[1])).text
    assert "waited for" in run and "2 places" in queue and 'href="/runs/post/b"' in queue
    assert "1 place" in (await ops.get(re.search(r'href="(/limits/[^"]+)"', run)[1] + "?only=waiting")).text
    assert ["1 limit" in (await ops.get(f"/limits?q={it}")).text for it in ("VENDOR", "other")] == [True, False]
