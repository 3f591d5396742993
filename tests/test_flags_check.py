"""`rampguard check --live`, as a command."""

import os
import subprocess
import sys

from tests.flag_plans import FIVE, HALF, plan_text


def check(folder, text, *options, **secrets):
    (plan := folder / "plan.yaml").write_text(text)
    command = [sys.executable, "-m", "rampguard", "check", plan, *options]
    result = subprocess.run(command, env=os.environ | secrets, capture_output=True, text=True, timeout=120)
    assert result.stderr == ""
    assert not any(secret in result.stdout for secret in secrets.values())
    return result.returncode, result.stdout


def test_a_sound_flag_passes_with_its_stage_and_what_is_unproven(growthbook, tmp_path):
    growthbook.create_flag("e", coverage=0.5)
    growthbook.answers.append((429, {"Retry-After": "1"}))
    code, output = check(tmp_path, plan_text(growthbook.in_plan()), "--live", FLAG_TOKEN=growthbook.secret)
    assert code == 0
    assert "now: on, serving control 50%, treatment 50%, which is stage 1" in output
    assert "not proven: that no required review blocks" in output
    assert growthbook.comments == []


def test_every_flag_is_tried_and_one_failure_fails_the_check(launchdarkly, flag_hook, tmp_path):
    launchdarkly.create_flag("off", on=False)
    flag_hook.reports_state = False
    services = {"absent": "vendor", "off": "vendor", "hooked": "hook", "unset": "keyless", "served": "own"}
    text = f"""
flag_services:
  vendor: {launchdarkly.in_plan()}
  hook: {flag_hook.in_plan()}
  keyless: {launchdarkly.in_plan().replace("FLAG_TOKEN", "NO_SUCH_TOKEN")}
  own: {{kind: flagd}}
experiments:
""" + "".join(
        f"  {name}: {{flag: {{service: {each}}}, ramp: [{{split: {FIVE}}}]}}\n" for name, each in services.items()
    )
    code, output = check(tmp_path, text, "--live", FLAG_TOKEN=launchdarkly.secret, HOOK_SECRET=flag_hook.secret)
    assert code == 1
    for line in (
        "FAILED: the flag 'absent' is not in LaunchDarkly",
        "now: off; when on it would serve control 100%, which is no stage of the plan",
        "it reports no state",
        "FAILED: flag service keyless: the variable in secret_env is not set",
        "rampguard serves this flag itself",
        "2 of 5 flags failed.",
    ):
        assert line in output
    assert flag_hook.commands == []


def test_without_live_nothing_is_called(growthbook, tmp_path):
    code, _ = check(tmp_path, plan_text(growthbook.in_plan(), splits=[HALF]), FLAG_TOKEN=growthbook.secret)
    assert (code, growthbook.requests) == (0, [])
