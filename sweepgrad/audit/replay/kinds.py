"""Which class steers a replay."""

from sweepgrad.audit.against.replays import DRAWS_OF, OtherCommand, Recording, UnderOtherDraws
from sweepgrad.audit.replay.feeding import FedReplay
from sweepgrad.audit.replay.recording import RecordingReplay
from sweepgrad.audit.replay.steering import Steering
from sweepgrad.ledger import Replay, Role


def steering_of(order: Replay) -> type[Steering]:
    if order.role in DRAWS_OF.values():
        return UnderOtherDraws
    if order.role == Role.EXACT:
        return Recording if order.against else RecordingReplay
    return OtherCommand if order.against and order.alone else FedReplay
