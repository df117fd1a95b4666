"""Who works here. In a real back office, these would be functions that ask your directory."""

CLERK = set[str]()
MANAGER = {"claims:approve", "perdure:operate"}

SCOPES = {
    "web": {"perdure:delegate"},
    "ana@acme": CLERK,
    "max@acme": MANAGER,
    "eve@acme": MANAGER,
    "nightly@acme": {"claims:pay"},
    "bob@globex": CLERK,
    "kim@globex": MANAGER,
    "lee@globex": MANAGER,
    "nightly@globex": {"claims:pay"},
}
TENANTS = {name: name.partition("@")[2] for name in SCOPES if "@" in name}
PEOPLE = [name for name in TENANTS if not name.startswith("nightly@")]
