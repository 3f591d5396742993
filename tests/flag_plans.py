"""Plans with one flag, and its switch."""

from alerts.flags.factory import open_switch
from alerts.flags.switch import Change
from devtools.receiver import KEY
from monitor.plan_file import parse_plan

CHANGE = Change("dec_1", "The gate opened.")
FIVE = {"control": 95, "treatment": 5}
HALF = {"control": 50, "treatment": 50}


def plan_text(service, flag="", splits=(FIVE, HALF), name="e"):
    ramp = ", ".join(f"{{split: {split}}}" for split in splits)
    experiment = f"  {name}:\n    flag: {{{flag}}}\n    gate: soak\n    ramp: [{ramp}]\n"
    return f"flag_services:\n  main: {service}\nexperiments:\n{experiment}"


def switch_for(server, session, flag="", splits=(FIVE, HALF), secret=None):
    plan = parse_plan(plan_text(server.in_plan(), flag, splits))
    right = KEY if plan.flag_services["main"].kind == "webhook" else server.secret.encode()
    return open_switch(plan, "e", {"main": secret or right}, session)
