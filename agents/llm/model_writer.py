"""A language model as the writer: it answers a plan with moves, an edit or a new kernel."""

from hotloop.agents.llm import briefing
from hotloop.agents.llm.answers import Answer, answer_in, check_syntax
from hotloop.agents.search import external_code
from hotloop.agents.search.run import TaskRun
from hotloop.agents.search.state import Plan

MOST_FEEDBACK_CHARACTERS = 4000
MOST_QUOTED_CHARACTERS = 20_000


def ask(plan: Plan, run: TaskRun) -> str:
    """Raises NoReply."""
    parent, feedback = plan.parent, plan.feedback
    if feedback and len(feedback) > MOST_FEEDBACK_CHARACTERS:  # a compiler names the cause first, and Python last
        feedback = f"{feedback[: MOST_FEEDBACK_CHARACTERS // 2]}\n...\n{feedback[-MOST_FEEDBACK_CHARACTERS // 2 :]}"
    with run.writing:  # these parse code, and Python 3.11.5 to 3.11.7 raise SystemError if two threads do so at once
        kernels = {
            "parent": briefing.describe(parent, run) if parent and not plan.rejected else None,
            "inspiration": briefing.describe(plan.inspiration, run) if plan.inspiration and not feedback else None,
            "rejected": plan.rejected and (plan.rejected.text if plan.rejected.trusted else _code_to_edit(plan, run)),
        }
    return briefing.consult(
        run.models["writer"],
        plan.question,
        "write",
        run,
        library=briefing.uses_library(parent.candidate if parent else None, run),
        rejected_moves=plan.rejected and plan.rejected.trusted,
        unusable=plan.unusable[-MOST_QUOTED_CHARACTERS:],
        idea=plan.idea,
        feedback=feedback,
        **kernels,
    )


def read(reply: str, plan: Plan, run: TaskRun) -> Answer:
    answer = answer_in(reply, _code_to_edit(plan, run))
    if not answer.is_moves:
        check_syntax(answer.text)
    return answer


def _code_to_edit(plan: Plan, run: TaskRun) -> str | None:
    candidate = plan.rejected or (plan.parent.candidate if plan.parent else None)
    return external_code.code_of(candidate, run) if candidate else None
