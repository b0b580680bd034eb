"""Checks a backward pass in the other ways that training calls it."""

from hotloop.tools.judge.accuracy.cases import Case
from hotloop.tools.judge.bench import Bench
from hotloop.tools.judge.results import CaseResult, Rejected
from hotloop.tools.judge.worker.remote import Remote
from hotloop.tools.judge.worker.step import Use
from hotloop.tools.judge.worker.variants import comparable

# With what it usually means when only that one fails.
USES: dict[Use, str] = {
    "no_grad": "This call was under torch.no_grad(), and the one with gradients was right.",
    "two forwards": "Another forward ran before this backward: save new tensors in ctx, and nothing elsewhere.",
    "retain_graph": "This was the second backward of one forward: backward must not change or free what was saved.",
}


def judge_use(bench: Bench, kernel: Remote, case: Case, use: Use) -> CaseResult:
    """On a case that the kernel has just passed. It is skipped if the reference fails it too."""
    stage, reference, eager = bench.stage, bench.reference, comparable(bench.task, "eager")

    def attempt(remote: Remote, variant: str) -> CaseResult:
        stage.fill(case)
        try:
            with stage.phase("run"):
                stage.run(remote, variant, use=use)
            stage.check_arguments()
        except Rejected as rejected:
            if rejected.outcome not in ("error", "wrong"):
                raise
            stage.distrust()
            return CaseResult(name=use, status="failed", note=rejected.reason)
        # Judging may run the reference again, over its results.
        results = [each.clone() if remote is reference else each for each in stage.results(remote)]
        return bench.oracle.judge(case, results).model_copy(update={"name": use})

    if (result := attempt(kernel, "kernel")).status == "passed":
        return result
    stage.fill(case)
    stage.run(reference, eager)  # for its gradients, which a call under no_grad leaves as they are
    if (theirs := attempt(reference, eager)).status == "failed":
        return CaseResult(name=use, status="skipped", note=f"the reference fails it too: {theirs.note[:300]}")
    return result.model_copy(update={"note": f"{result.note}\n{USES[use]}"})
