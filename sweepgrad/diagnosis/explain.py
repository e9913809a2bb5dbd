"""Ask the causes about the checks' differences. Only this file knows that one cause hides another."""

from dataclasses import replace

from sweepgrad.diagnosis.answers import Difference
from sweepgrad.diagnosis.causes import CAUSES, unexplained
from sweepgrad.diagnosis.evidence import Evidence
from sweepgrad.diagnosis.findings import ANY, Cause, Finding, as_measured
from sweepgrad.diagnosis.verdict import NamedCause
from sweepgrad.ledger import Gap, Seen

Found = tuple[Cause, Finding]


def causes(evidence: Evidence, differences: list[Difference]) -> list[NamedCause]:
    """Upstream first. Where no cause fits, the first difference is given as it was measured."""
    if not differences:
        return []
    found = [
        (cause, finding)
        for cause in CAUSES
        for kind, explain in cause.explains.items()
        for difference in differences
        if isinstance(difference, kind)
        for finding in explain(evidence, difference)
    ]
    standing = _standing(found) or [(unexplained.CAUSE, as_measured(differences[0]))]
    return [_named(evidence, cause, finding) for cause, finding in standing]


def merged(by_optimizer: dict[str, list[NamedCause]]) -> list[NamedCause]:
    """Each cause once. One that not all optimizers have says whose it is."""
    kept = []
    for id in dict.fromkeys(cause.id for cause in (*CAUSES, unexplained.CAUSE)):
        found = [(name, named) for name, own in by_optimizer.items() for named in own if named.id == id]
        if found:
            name, named = found[0]
            shared = len(found) == len(by_optimizer)
            kept.append(named if shared else replace(named, evidence=f"for {name}, {named.evidence}"))
    return kept


def _standing(found: list[Found]) -> list[Found]:
    """The first finding of each cause that nothing explains away.

    What was seen directly is weighed first, then what was inferred, and last what stands only if nothing else does.
    """
    certain = {cause.id for cause, finding in found if not (finding.inferred or finding.unless)}
    kept: dict[str, Found] = {}
    for cause, finding in sorted(found, key=lambda pair: (pair[1].unless == ANY, pair[1].inferred)):
        if not _is_explained_away(finding, certain, kept):
            first = kept.setdefault(cause.id, (cause, finding))[1]
            if first.joins and finding.joins and first is not finding:
                kept[cause.id] = cause, replace(first, evidence=f"{first.evidence}. Also {finding.evidence}")
    return [kept[cause.id] for cause in CAUSES if cause.id in kept]


def _is_explained_away(finding: Finding, certain: set[str], kept: dict[str, Found]) -> bool:
    if finding.unless == ANY:
        return bool(kept)
    if (certain | kept.keys()).intersection(finding.unless):
        return True
    upstream = (cause.changes_the_gradient and other.step <= finding.step for cause, other in kept.values())
    return finding.inferred and any(upstream)


def _gap(evidence: Evidence, cause: Cause, finding: Finding) -> Gap | None:
    """The comparison in which this cause shows. One that it passed must not be shown beside it."""
    if finding.gap or not cause.changes_the_gradient:
        return finding.gap
    return next((found.gap for found in evidence.differing if found.update.step >= finding.step), None)


def _named(evidence: Evidence, cause: Cause, finding: Finding) -> NamedCause:
    texts = dict(fact.value for run in reversed(evidence.runs) for fact in run.facts(Seen.LINE))
    sites = finding.site.split(" > ") if finding.site else []
    text = finding.evidence + (evidence.clip_rate if cause.id.startswith("clip_") else "")
    return NamedCause(
        cause.id,
        cause.kind,
        f"{text} ({sites[0]})" if sites and not finding.joins else text,
        finding.fix or (evidence.against and cause.fix_against) or cause.fix,
        finding.step,
        sites[0] if sites else None,
        [(site, texts[site]) for site in sites if texts.get(site)],
        _gap(evidence, cause, finding),
    )
