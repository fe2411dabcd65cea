"""Which checks a replica gets, and in what order."""

from collections.abc import Awaitable, Callable

from prefixgate.gateway.doctor import cache, prompts, serving, tiers
from prefixgate.gateway.doctor.engine import Engine
from prefixgate.gateway.doctor.findings import Finding, Level
from prefixgate.gateway.relay.failures import Declined, UpstreamError

_Check = Callable[[Engine], Awaitable[Finding]]  # Its name is that of its finding.

_FOR_ALL: tuple[_Check, ...] = (
    serving.version,
    serving.model,
    serving.dev_mode,
    serving.completions,
)
_IF_IT_GENERATES: tuple[_Check, ...] = (
    serving.chat,
    serving.token_ids,
    serving.timings,
    prompts.render,
    cache.metrics,
    cache.cached_tokens,
    cache.kv_events,
    tiers.tiers,
    prompts.template,
    prompts.bos,
    prompts.responses_bos,
    serving.resume,
)
_NEED_TEXT = (serving.chat, prompts.render, prompts.bos, prompts.responses_bos)


async def check_engine(engine: Engine) -> list[Finding]:
    findings = [await _run(check, engine) for check in _FOR_ALL]
    for check in _IF_IT_GENERATES if engine.answers else ():
        if not (engine.model.tokens_only and check in _NEED_TEXT):
            findings.append(await _run(check, engine))
    return findings


async def _run(check: _Check, engine: Engine) -> Finding:
    try:
        return await check(engine)
    except UpstreamError as error:
        seen, answered = f"It {error}", isinstance(error, Declined)
    except RecursionError:
        seen, answered = "It sent JSON that is nested too deeply to read", False
    if check is serving.completions or (not answered and await engine.is_dead()):
        change = "Look for the cause in the engine's output."
        return Finding(check.__name__, Level.BROKEN, seen, "Requests fail.", change)
    return Finding(
        check.__name__,
        Level.WARNING,
        seen,
        "This could not be checked, and the gateway may have to do without it.",
        "Let the gateway reach that route, and look for the cause in the engine's output.",
    )
