"""The one door to a language model: bounded retries, hard caps, and every prompt and reply in the log."""

import copy
import functools
import os
import re
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from types import ModuleType
from typing import Any

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from hotloop.agents.search.budget import Budget
from hotloop.memory.events import EventLog, ModelAsked, ModelReplied, Notice
from hotloop.tasks import TaskError

Messages = list[dict[str, str]]

ATTEMPTS = 3
TIMEOUT_S = 300.0
BACKOFF_S = 2.0
POLL_S = 0.1
MOST_REPLY_TOKENS = 16_000
FEWEST_REPLY_TOKENS = 500  # a kernel does not fit in less
UNKNOWN_PRICE = (15e-6, 75e-6)  # dollars per token in and out: dear enough that a cap holds for an unlisted model

# Other providers cache a repeated prefix without being asked.
_CACHE_SYSTEM_MESSAGE = {"cache_control_injection_points": [{"location": "message", "role": "system"}]}
_WHOLE_REPLY = {"stop", "end_turn", "stop_sequence", "eos", "eos_token", "complete", "completed"}
_NO_QUOTA = re.compile(r"insufficient_quota|exceeded your current quota|credit balance|billing", re.IGNORECASE)
_UNREACHABLE = re.compile(r"Connection (error|refused)|Name or service not known|name resolution")
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)


class NoReply(Exception):
    """This question got no usable answer. Others may."""


class PromptTooLong(NoReply):
    """A shorter prompt may fit the model's context."""


class _Transient(NoReply):
    """Worth another try."""


@functools.cache
def load_litellm() -> ModuleType:
    # At import it would otherwise fetch two files from GitHub, and load any .env file it finds.
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"
    os.environ["LITELLM_MODE"] = "PRODUCTION"
    try:
        import litellm
    except ImportError as error:
        raise TaskError("--model needs litellm: pip install 'litellm>=1.83'") from error
    litellm.suppress_debug_info = True
    litellm.telemetry = False
    return litellm


def check_model(model: str, api_base: str | None) -> None:
    litellm = load_litellm()
    try:
        litellm.get_llm_provider(model, api_base=api_base)
    except litellm.BadRequestError:
        raise TaskError(
            f"no provider is known for the model {model!r}. Write provider/name, such as openai/{model} "
            "for a server that speaks OpenAI's protocol"
        ) from None


def logged_reply(log: EventLog, question: str) -> str | None:
    replies = (event for event in list(log.events) if isinstance(event, ModelReplied) and event.problem is None)
    return next((reply.text for reply in replies if reply.question == question), None)


class Client:
    """Safe to share between the writer's threads."""

    def __init__(self, model: str, api_base: str | None, budget: Budget, log: EventLog) -> None:
        self._litellm = load_litellm()
        self._model = model
        self._api_base = api_base
        self._budget = budget
        self._log = log
        self._turn = threading.Condition()
        self._in_flight = 0
        self.stop_reason: str | None = None  # once set, no more calls are made
        listed = self._listing()
        self._priced = "input_cost_per_token" in listed and "output_cost_per_token" in listed
        self._price = UNKNOWN_PRICE
        if self._priced:
            self._price = (listed["input_cost_per_token"], listed["output_cost_per_token"])
        self._most_tokens = min(listed.get("max_output_tokens") or MOST_REPLY_TOKENS, MOST_REPLY_TOKENS)

    def ask(self, question: str, messages: Messages) -> str:
        """`question` names what is asked: a resumed run reads the reply from the log, and does not pay again."""
        if (reply := logged_reply(self._log, question)) is not None:
            return reply
        retrying = Retrying(
            retry=retry_if_exception_type(_Transient),
            stop=stop_after_attempt(ATTEMPTS),
            wait=wait_random_exponential(multiplier=BACKOFF_S, max=30),
            sleep=lambda seconds: self._await(lambda: threading.Event().wait(seconds)),
            reraise=True,
        )
        try:
            return retrying(self._try_once, question, messages)
        except _Transient as fault:
            if _UNREACHABLE.search(str(fault)):
                self._give_up("The model's server cannot be reached: check --api-base and the network", str(fault))
            raise

    def _try_once(self, question: str, messages: Messages) -> str:
        asked, reply_tokens = self._reserve(messages)
        try:
            return self._exchange(question, asked, reply_tokens)
        finally:
            with self._turn:
                self._in_flight -= 1
                self._turn.notify_all()

    def _reserve(self, messages: Messages) -> tuple[ModelAsked, int]:
        """Books the call's highest possible cost before it is made, so that parallel calls cannot pass a cap."""
        # Code runs at three to four bytes a token. Two is a safe bound that needs no tokenizer.
        prompt_tokens = sum(len(message["content"].encode()) // 2 + 8 for message in messages)
        prompt_usd = prompt_tokens * self._price[0]
        with self._turn:
            while True:
                self._budget.check()
                if self.stop_reason:
                    raise NoReply(self.stop_reason)
                room, cap = self._budget.affordable(prompt_tokens, prompt_usd, self._price[1], self._most_tokens)
                if room == self._most_tokens or not self._in_flight:
                    break
                self._turn.wait(POLL_S)  # calls in flight will give back most of what they booked
            if cap and room < FEWEST_REPLY_TOKENS:
                self.stop_reason = cap
                raise NoReply(cap)
            asked = ModelAsked(
                call=uuid.uuid4().hex[:12],
                model=self._model,
                messages=[{**message, "content": redact(message["content"])} for message in messages],
                tokens=prompt_tokens + room,
                usd=prompt_usd + room * self._price[1],
            )
            self._log.append(asked)
            self._in_flight += 1
        return asked, room

    def _exchange(self, question: str, asked: ModelAsked, reply_tokens: int) -> str:
        import openai  # litellm's errors derive from this library's, and from no single class of its own

        def settle(text: str, problem: str | None, tokens: int, usd: float) -> None:
            fields: dict[str, Any] = {"text": text, "problem": problem, "tokens": tokens, "usd": usd}
            self._log.append(ModelReplied(call=asked.call, question=question, priced=self._priced, **fields))

        request = functools.partial(
            self._litellm.completion,
            model=self._model,
            api_base=self._api_base,
            api_key=self._placeholder_key(),
            messages=copy.deepcopy(asked.messages),  # litellm edits them
            max_tokens=reply_tokens,
            timeout=TIMEOUT_S,
            max_retries=0,  # only one layer may retry, or the attempts multiply
            **(_CACHE_SYSTEM_MESSAGE if "claude" in self._model else {}),
        )
        try:
            response = self._await(request)
        except openai.OpenAIError as error:
            message = redact(str(error))
            if isinstance(error, self._litellm.Timeout):  # the server may have done the work, and billed it
                settle("", message, asked.tokens, asked.usd)
            else:
                settle("", message, 0, 0.0)
            raise self._classify(error, message) from None
        text, problem = _read(response)
        usage = getattr(response, "usage", None)
        if usage and usage.total_tokens:
            usd = usage.prompt_tokens * self._price[0] + usage.completion_tokens * self._price[1]
            billed = response._hidden_params.get("response_cost") if self._priced else None
            settle(text, problem, usage.total_tokens, billed or usd)
        else:
            settle(text, problem, asked.tokens, asked.usd)
        if problem:
            raise _Transient(problem)
        return text

    def _classify(self, error: Exception, message: str) -> NoReply:
        litellm = self._litellm
        if isinstance(error, litellm.ContextWindowExceededError):
            return PromptTooLong(message)
        status = getattr(error, "status_code", 500)
        if status == 402 or _NO_QUOTA.search(message):
            fix = "The account's quota is spent: check its billing"
        elif status in (401, 403) or "api_key" in message.lower():
            fix = "The key is wrong or missing: set the provider's API key variable"
        elif status == 404:
            fix = "The server does not know this model: check --model and --api-base"
        else:
            return _Transient(message) if status in (408, 409, 429) or status >= 500 else NoReply(message)
        self._give_up(fix, message)
        return NoReply(message)

    def _give_up(self, fix: str, message: str) -> None:
        with self._turn:
            if self.stop_reason != "model_refused":
                self._log.append(Notice(text=f"{fix}, then run the same command again. {message}"))
            self.stop_reason = "model_refused"

    def _await(self, blocking: Callable[[], Any]) -> Any:
        """Runs `blocking` on a thread that nobody waits for once Ctrl-C or the clock stops the run."""
        outcome: Future[Any] = Future()

        def work() -> None:
            try:
                outcome.set_result(blocking())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        while not wait([outcome], POLL_S).done:
            self._budget.check()
        return outcome.result()

    def _listing(self) -> dict[str, Any]:
        """The model's row in litellm's own price list. Its look-up function would ask some providers' hosts."""
        name, provider, _, _ = self._litellm.get_llm_provider(self._model, api_base=self._api_base)
        rows = self._litellm.model_cost
        return next((rows[key] for key in (self._model, f"{provider}/{name}", name) if key in rows), {})

    def _placeholder_key(self) -> str | None:
        """A local server needs no key, but OpenAI's client will not start without one."""
        keyless = self._api_base and self._model.startswith("openai/") and not os.environ.get("OPENAI_API_KEY")
        return "none" if keyless else None


def _read(response: Any) -> tuple[str, str | None]:
    """The reply's text, and what is wrong with it."""
    if not response.choices:
        return "", "the reply is empty"
    choice = response.choices[0]
    text = redact(choice.message.content or "")
    # litellm reports a provider's error, and any reason that it does not know, as "stop".
    native = (getattr(choice, "provider_specific_fields", None) or {}).get("native_finish_reason")
    reason = str(native or choice.finish_reason).lower()
    if reason not in _WHOLE_REPLY:
        return text, f"the reply was cut off ({reason})"
    return text, None if text.strip() else "the reply is empty"


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= 12 and _SECRET_NAME.search(name):
            text = text.replace(value, f"<{name}>")
    return text
