"""The outbox and signed webhooks, against receivers on loopback."""

import asyncio
import base64
import json
from contextlib import closing
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import aiohttp
import msgspec
import pytest

from alerts import http, outbox
from alerts.outbox import DeliveryFailed, Outbox
from alerts.secrets import load_secret
from alerts.webhook import Webhook
from devtools.receiver import KEY, SECRET, Receiver
from devtools.servers import free_port
from monitor.plan_file import parse_plan
from tests.courier import Courier
from tests.helpers import plan
from tests.made_up import decision

ABORT = decision("abort")


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(outbox, "FIRST_RETRY", 0.01)


@pytest.fixture
def pager():
    with closing(Receiver()) as pager:
        yield pager


@pytest.fixture
async def courier(session, receiver, pager):
    courier = Courier({"flags": Webhook(receiver.url, KEY, session), "pager": Webhook(pager.url, KEY, session)})
    yield courier
    await courier.outbox.follow([])


async def failure_of(url, session):
    with pytest.raises(DeliveryFailed) as failed:
        await Webhook(url, KEY, session).send(ABORT)
    return failed.value


async def test_a_decision_arrives_whole_and_signed(receiver, session):
    sent = decision("abort", experiment="größe ✓")
    await Webhook(receiver.url, KEY, session).send(sent)
    assert receiver.decisions() == [json.loads(msgspec.json.encode(sent))]
    [(_, headers, body)] = receiver.requests
    assert headers["content-type"] == "application/json"
    assert json.loads(body)["timestamp"] == sent.ts


@pytest.mark.parametrize("written", [SECRET, f"{SECRET}\r\n", SECRET.rstrip("="), base64.b64encode(KEY).decode()])
def test_a_secret_file_is_found_beside_the_plan(tmp_path, receiver, written):
    (tmp_path / "hook.key").write_text(written)
    text = plan() + receiver.in_plan().replace("secret_env: HOOK_SECRET", "secret_file: hook.key")
    assert load_secret("flags", parse_plan(text).receivers["flags"], tmp_path) == KEY


async def test_failures_are_retried_with_one_id_and_one_body(courier, receiver):
    receiver.answers = [(500, {}), (404, {}), (429, {})]
    await courier.work(("flags", ABORT))
    assert [each["id"] for each in receiver.decisions()] == [ABORT.id] * 4
    assert len({body for _, _, body in receiver.requests}) == 1
    assert courier.outbox.attempts == {("flags", "failed"): 3, ("flags", "delivered"): 1}


async def test_410_is_final_for_that_decision_only(courier, receiver):
    receiver.answers = [(410, {})]
    later = decision("hold")
    await courier.work(("flags", ABORT))
    await courier.work(("flags", later))
    assert [each["id"] for each in receiver.decisions()] == [ABORT.id, later.id]
    assert courier.outbox.attempts == {("flags", "refused"): 1, ("flags", "delivered"): 1}


async def test_retry_after_is_obeyed(courier, receiver):
    receiver.answers = [(429, {"Retry-After": "1"})]
    await courier.work(("flags", ABORT))
    [first, second] = (arrived for arrived, _, _ in receiver.requests)
    assert second - first > 0.99


async def test_retry_after_may_be_a_date(receiver, session):
    in_ten_minutes = format_datetime(datetime.now(UTC) + timedelta(minutes=10), usegmt=True)
    receiver.answers = [(503, {"Retry-After": in_ten_minutes})]
    assert 500 < (await failure_of(receiver.url, session)).retry_after <= 600


@pytest.mark.parametrize("nonsense", ["soon", "-5", "", "Mon, 04 Jan 99999999999999999999 10:00:00 GMT"])
async def test_an_unreadable_retry_after_is_ignored(receiver, session, nonsense):
    receiver.answers = [(503, {"Retry-After": nonsense})]
    failure = await failure_of(receiver.url, session)
    assert (failure.retry_after, failure.is_final) == (0, False)


async def test_pauses_double_and_have_ceilings(monkeypatch):
    pauses, asked = [], [0] * 15 + [600, 10**9]

    class Failing:
        async def send(self, _):
            if asked:
                raise DeliveryFailed("down", asked.pop(0))

    async def skip(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(outbox.asyncio, "sleep", skip)
    box = Outbox({"flags": Failing()}, mark_done=None)
    await box.follow([("flags", ABORT)])
    await box.wait(30)
    assert pauses[:3] == [0.01, 0.02, 0.04]
    assert pauses[-4:] == [60, 60, 600, 3600]


@pytest.mark.parametrize("status", [307, 308])
async def test_a_redirect_is_a_failure_and_is_not_followed(courier, receiver, pager, status):
    receiver.answers = [(status, {"Location": pager.url})]
    await courier.work(("flags", ABORT))
    assert (len(receiver.requests), pager.requests) == (2, [])
    assert courier.outbox.attempts["flags", "failed"] == 1


@pytest.mark.parametrize("credentials", ["", "user:hunter2@", "user:hunter2%E2%9C%93@"])
async def test_an_unreachable_receiver_is_retried_and_its_url_is_not_logged(session, caplog, credentials):
    courier = Courier({"flags": Webhook(f"http://{credentials}127.0.0.1:{free_port()}/hunter2", KEY, session)})
    await courier.work(("flags", ABORT), until=lambda: courier.outbox.attempts["flags", "failed"] >= 2)
    await courier.outbox.follow([])
    assert not courier.done
    assert "abort of e did not reach flags" in caplog.text
    assert "hunter2" not in caplog.text


async def test_a_receiver_that_never_answers_times_out(receiver, session, monkeypatch):
    monkeypatch.setattr(http, "TIMEOUT", aiohttp.ClientTimeout(total=0.1))
    receiver.answering.clear()
    assert not (await failure_of(receiver.url, session)).is_final


async def test_a_hanging_receiver_delays_no_other(courier, receiver, pager):
    pager.answering.clear()
    await courier.work(("pager", ABORT), ("flags", ABORT), until=lambda: courier.done and pager.requests)
    assert courier.done == [("flags", ABORT)]
    assert courier.outbox.attempts == {("flags", "delivered"): 1}  # the pager's first attempt is still open

    pager.answering.set()
    await courier.work()
    assert receiver.decisions() == pager.decisions()


async def test_a_resume_does_not_overtake_its_hold(courier, receiver):
    receiver.answers = [(503, {})] * 3
    await courier.work(*(("flags", decision(action, number)) for number, action in enumerate(["hold", "resume"] * 2)))
    assert [each["action"] for each in receiver.decisions()] == ["hold"] * 4 + ["resume", "hold", "resume"]


async def test_a_resume_is_not_marked_before_its_hold(courier, receiver):
    """Or after a crash in between, the hold alone would be sent again."""
    hold, resume = ("flags", decision("hold")), ("flags", decision("resume"))
    receiver.answering.clear()
    courier.undelivered += [hold, ("pager", ABORT), resume]
    await courier.outbox.follow(courier.undelivered)
    async with asyncio.timeout(30):
        while not courier.outbox.attempts:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
    receiver.answering.set()  # both go out while the abort is being marked
    await courier.work()
    assert courier.done.index(hold) < courier.done.index(resume)


async def test_a_stuck_hold_delays_neither_an_abort_nor_other_holds(courier, receiver):
    receiver.answers = [(503, {"Retry-After": "600"})]
    await courier.work(("flags", decision("hold")), until=lambda: courier.outbox.attempts)
    free = [ABORT, decision("hold", 1, cause="stale"), decision("hold", 2, experiment="other")]
    entries = [("flags", each) for each in (decision("resume"), *free)]
    await courier.work(*entries, until=lambda: len(courier.done) >= len(free))
    assert {each.id for _, each in courier.done} == {each.id for each in free}
    assert not receiver.decisions("resume")


async def test_a_worker_that_steps_down_stops_retrying(courier, receiver, monkeypatch):
    monkeypatch.setattr(outbox, "LONGEST_RETRY", 0.01)
    receiver.answers = [(503, {})] * 1000
    await courier.work(("flags", ABORT), until=lambda: courier.outbox.attempts)
    await courier.outbox.follow([])
    attempts = courier.outbox.attempts.total()
    await asyncio.sleep(0.2)
    assert courier.outbox.attempts.total() == attempts
    assert not courier.done
