from desk import desk
from intake import intake, reader
from payouts import nightly, pay, payout
from resources import resources

from people import SCOPES, TENANTS
from perdure import App, Schedule

app = App(
    agents=[reader, desk],
    workflows=[intake, nightly, payout],
    actions=[pay],
    schedules=[
        Schedule(f"nightly-{tenant}", "every day at 02:00", workflow=nightly, principal=f"nightly@{tenant}")
        for tenant in ("acme", "globex")
    ],
    scopes=SCOPES,
    tenant=TENANTS,
    lifespan=resources,
)
