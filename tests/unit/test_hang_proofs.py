"""What is proven from made-up trails. NCCL's calls only queue, which no machine without a GPU shows."""

import pytest

from sweepgrad.audit.replay import loops
from sweepgrad.diagnosis.hangs import account
from sweepgrad.diagnosis.hangs.proofs import Meetings
from sweepgrad.jobs.failures import Failure
from sweepgrad.ledger.collectives import Call, Collective, Leaving, Left, Parting, Place, Standstill, Trail
from sweepgrad.secrets.hidden import Secrets


def collective(line=1, kind="all_reduce", group="0", members=(0, 1), backend="nccl", size=4, **more):
    place = Place([f"train.py:{line}"], texts={f"train.py:{line}": "a line"})
    return Collective(kind, group, list(members), backend, 0, place, size // 4, "float32", size, **more)


def trail(*collectives, end=None, waits=None, idle=False):
    calls = [Call(one, number, number, 0) for number, one in enumerate(collectives)]
    word = None if waits is None else Standstill(len(calls), 3, [], waits, idle, None)
    return Trail(calls, end=end and Left(end, len(calls), Place()), standstill=word)


def proof_of(*trails):
    met = Meetings(list(trails))
    return met.conflict() or met.abandoned(messages_too=False) or met.deadlock()


A, B = (collective(line, group=str(line), holds_the_gpu=True) for line in (1, 2))


def test_a_rank_that_queued_more_calls_is_named_at_the_first_that_differs():
    barrier = collective(9, "barrier", group="1")
    met = Meetings([trail(A, barrier, A, A), trail(A, A, A)])
    found = account.mismatch(met.conflict(), met)
    assert (found.how, found.step, found.rank, found.lines[0][0]) == (Parting.CALLS, 2, 0, "train.py:9")


def test_gpus_that_were_given_two_groups_in_other_orders_are_stuck():
    assert proof_of(trail(A, B, waits=False), trail(B, A, waits=False)).how == Parting.CIRCLE
    assert proof_of(trail(A, B, waits=True), trail(A, B, waits=True)) is None
    assert proof_of(trail(A, B, A, B, waits=True), trail(A, waits=False)) is None


def test_asynchronous_calls_may_come_in_any_order():
    a, b = collective(1, group="1"), collective(2, group="2")
    assert proof_of(trail(a, b, waits=True), trail(b, a, waits=True)) is None
    assert proof_of(trail(a, waits=True), trail(b, waits=True)).how == Parting.CIRCLE
    assert proof_of(trail(a, waits=False), trail(b, waits=True)) is None


def test_on_gloo_a_rank_that_uses_its_cpu_is_not_waiting():
    a, b = (collective(line, group=str(line), backend="gloo") for line in (1, 2))
    assert proof_of(trail(a, waits=True, idle=True), trail(b, waits=True, idle=True)).how == Parting.CIRCLE
    assert proof_of(trail(a, waits=True, idle=False), trail(b, waits=True, idle=True)) is None


@pytest.mark.parametrize("end", [None, *sorted(set(Leaving) - {Leaving.DESTROYED})], ids=str)
def test_only_a_rank_that_ended_by_itself_is_to_blame(end):
    found = proof_of(trail(A, A, waits=True), trail(A, end=end))
    assert (found and found.how) == (Parting.GONE if end == Leaving.ENDED else None)


def test_a_receive_that_nobody_answers_is_a_fault_only_if_it_is_waited_for():
    receive = collective(kind="recv", peer=1, backend="gloo")
    assert proof_of(trail(receive, waits=False), trail(end=Leaving.ENDED)) is None
    assert proof_of(trail(receive, waits=True, idle=True), trail(end=Leaving.ENDED)).how == Parting.GONE


def test_ranks_that_met_from_other_lines_before_are_blamed_there():
    usual, extra, barrier = collective(1), collective(2), collective(3, "barrier")
    met = Meetings([trail(usual, extra, usual), trail(usual, usual, barrier)])
    found = account.mismatch(met.conflict(), met)
    assert found.lines[0][0] == "train.py:2" and "first parted after 1 update, meeting from different" in found.text


def test_a_secret_in_a_mismatch_is_hidden():
    secret = "hunter2-hunter2-hunter2"
    mismatch = {"text": f'while handling "{secret}"', "lines": [["train.py:1", f"send({secret})"]]}
    assert secret not in repr(Failure(None, 0, "", mismatch=mismatch).without(Secrets({"API_TOKEN": secret})))


@pytest.mark.parametrize(
    ("loop", "understood", "limits"),
    [
        ("for i, x in enumerate(tqdm(loader)): train(x)", True, 0),
        ("for x in loader:\n  if args.most and step >= args.most: break", True, 1),
        ("for x in loader:\n  if args.dry_run: break", True, 0),
        ("for x in loader:\n  if done: break", False, 0),
        ("for x in loader:\n  if time.time() > end: return", False, 0),
        ("for x in loader: yield x", False, 0),
        ("for x in islice(loader, 5): train(x)", False, 0),
        ("for x in loader: step()\ndef step(): sys.exit()", False, 0),
        ("batches = iter(loader)", False, 0),
    ],
)
def test_a_loop_is_understood_only_if_every_way_out_is(tmp_path, loop, understood, limits):
    (tmp_path / "train.py").write_text(loop)
    found = loops.at(f"{tmp_path}/train.py:1")
    assert (found.understood, len(found.limits)) == (understood, limits)
