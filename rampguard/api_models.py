"""What the API takes and gives. These check the requests, and make the OpenAPI document."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictBool, WithJsonSchema

from monitor import commands
from monitor.decisions import Cause, Decision, Record
from monitor.quantities import Duration, Instant, micros
from monitor.receivers import Action
from monitor.section import Name, Place, Section
from monitor.situation import Situation

StageNumber = Annotated[int, Field(strict=True, ge=0, le=10_000)]
Percent = Annotated[float, Field(strict=True, ge=0, le=100)]
WrittenDuration = Annotated[Duration, WithJsonSchema({"type": "string", "examples": ["90s", "1h30m", "2d"]})]
Revision = Annotated[str, Field(max_length=200)]


class Noted(Section):
    note: str = Field(default="", max_length=1000, description="For the audit log and the pages.")


class Command(Noted):
    def decide(self, at: Situation) -> list[Decision]:
        raise NotImplementedError


class Approve(Command):
    """Let the next stage start."""

    force: StrictBool = Field(default=False, description="Also past an undecided gate, its hold and the hours.")
    stage: StageNumber | None = Field(default=None, description="Refuse unless this is the next stage.")

    def decide(self, at: Situation) -> list[Decision]:
        return commands.approve(at, self.force, self.stage)


class Hold(Command):
    """Stop the ramp where it is. Harm still aborts."""

    def decide(self, at: Situation) -> list[Decision]:
        return commands.hold(at)


class Resume(Command):
    """Lift holds."""

    cause: Name | None = Field(default=None, description="Only the holds with this cause.")
    duration: WrittenDuration | None = Field(
        default=None, alias="for", description="How long their evidence cannot hold again; a day unless given."
    )

    def decide(self, at: Situation) -> list[Decision]:
        return commands.resume(at, self.cause, commands.OVERRULED_FOR if self.duration is None else self.duration)


class Abort(Command):
    """Abort one treatment or all."""

    variant: Name | None = None

    def decide(self, at: Situation) -> list[Decision]:
        return commands.abort(at, self.variant)


class Restart(Command):
    """Forget the aborts, holds and evidence, and switch the flag on at a stage."""

    stage: StageNumber = 0

    def decide(self, at: Situation) -> list[Decision]:
        return commands.restart(at, self.stage)


class Split(Command):
    """Set or report the split. Give either `split` or `stage`."""

    split: dict[Name, Percent] | None = Field(default=None, description="Percent of traffic, by variant.")
    stage: StageNumber | None = None
    since: Instant | None = Field(default=None, description="When it changed, if that was earlier.")

    def contradictions(self) -> Iterator[tuple[Place, str]]:
        if (self.split is None) == (self.stage is None):
            yield (), "give either `split` or `stage`"

    def decide(self, at: Situation) -> list[Decision]:
        return commands.set_split(at, self.split, self.stage, micros(self.since) if self.since else None)


class Retire(Command):
    """Stop watching it, and leave its flag as it is."""

    def decide(self, at: Situation) -> list[Decision]:
        return commands.retire(at)


COMMANDS: list[type[Command]] = [Approve, Hold, Resume, Abort, Restart, Split, Retire]


class AuditQuery(Section):
    experiment: Name | None = None
    after: int = Field(default=0, ge=0, description="Only entries with a higher `seq`.")
    limit: int = Field(default=100, ge=1, le=1000)


class ArgoReport(Section):
    stage: int = Field(ge=0, le=10_000, description="The stage that the rollout is at; may be quoted.")
    revision: Revision = Field(default="", description="A new one starts the evidence afresh.")


class FlaggerMetadata(Section):
    token: str | None = Field(default=None, repr=False, description="In place of the Authorization header.")
    retries_within: WrittenDuration | None = Field(
        default=None, description="A call this soon after one that passed is its retry. Keep it under `interval`."
    )


class FlaggerCall(BaseModel):
    """Flagger's payload, whose other keys are ignored."""

    checksum: Revision = Field(min_length=1)
    metadata: FlaggerMetadata = FlaggerMetadata()


class Entry(BaseModel):
    """A decision or command in the audit log."""

    seq: int = Field(description="Its place in the whole log, from 1.")
    id: str
    ts: str
    experiment: str = Field(description="Empty if it is about the plan as a whole.")
    stage: int
    action: Action | Record
    cause: Cause
    variant: str | None
    metric: str | None
    units: dict[str, int]
    reason: str
    details: dict[str, Any]
    author: str


class Stored(BaseModel):
    decisions: list[Entry] = Field(description="Empty if nothing had to change.")


class Outcome(Stored):
    experiment: dict[str, Any] | None = Field(description="As in the status document; null while retired.")
    moves_flag: bool = Field(description="False if it has no flag, or is only observed.")
    flag_pending_after: int | None = Field(
        description="If the flag has yet to follow, the audit log says how that went after this `seq`."
    )


class AuditPage(BaseModel):
    entries: list[Entry]
    next: int | None = Field(description="The `after` of the next page, if there is one.")


class Verdict(BaseModel):
    verdict: Literal["pass", "wait", "abort"]
    stage: int | None = Field(description="The stage that it is about, if that is known.")
    reason: str


Condition = Literal["ok", "starting", "draining", "stuck", "redis_unusable"]


class Probed(BaseModel):
    status: Condition


class Problem(BaseModel):
    error: str
