"""What can be learned of a running vLLM or SGLang server before it is trusted with the answers."""

from dataclasses import dataclass, field
from typing import Any

from eagle3pipe.engine.client import Client, EmptyAnswer, Request, RequestFailed
from eagle3pipe.system.errors import Refusal, one_line

TokenizerProbe = tuple[str, list[int]]  # a text with chat markers, and the run's ids for it

_OWN_ADDRESS = "Give the address of the vLLM or SGLang server itself in engine.answer_urls."
_SGLANG_RESERVE = 64  # tokens of its context that it may keep for a draft


@dataclass(frozen=True)
class ServedModel:
    name: str  # for the `model` field of a request
    source: str  # the folder or hub id that it was loaded from, if the server tells; else the name
    context: int | None
    reserve: int = 0  # tokens of the context that a request cannot use
    architectures: list[str] = field(default_factory=list)  # only SGLang tells


def bears_name(source: str, model_path: str) -> bool:
    """Whether a folder or hub id is named after the model, as `nvidia/Kimi-K2.5-NVFP4` is after Kimi-K2.5."""

    def plain(text: str) -> str:
        return "".join(filter(str.isalnum, text.lower()))

    parts = model_path.rstrip("/").split("/snapshots/")[0].replace("--", "/").split("/")
    return plain(parts[-1]) in plain(source)


async def examine(
    client: Client, model_path: str, probe: TokenizerProbe, has_worked: bool = False
) -> ServedModel:
    """Finds the model and points the client at it. Raises Refusal, or RequestFailed where waiting may help.

    A server that `has_worked` is waited for whatever it replies: it may be restarting behind a gateway.
    """
    try:
        model = await _find_model(client, model_path)
        client.choose_model(model.name)
        await _check_tokenizer(client, probe)
        await _try_an_answer(client, probe[1])
    except RequestFailed as error:
        if error.status in (401, 403):
            fix = "Set VLLM_API_KEY to the key that it was started with."
            raise Refusal(f"{client.url} refuses our key.", fix) from None
        if has_worked or error.status in (None, 408, 429) or error.is_the_servers:
            raise
        raise Refusal(
            f"{client.url} cannot write answers: {one_line(error)}.",
            f"{_OWN_ADDRESS} Its /v1/completions must know `return_token_ids`; upgrade it if it does not.",
        ) from None
    return model


async def _find_model(client: Client, model_path: str) -> ServedModel:
    """Entries with a `parent` are LoRA adapters, and those with the same `root` are names of one model."""
    cards: dict[str, dict[str, Any]] = {}
    for each in await client.models():
        if not each.get("parent"):
            cards.setdefault(str(each.get("root") or each["id"]), each)
    found = [source for source in cards if len(cards) == 1 or bears_name(source, model_path)]
    if len(found) != 1:
        raise Refusal(
            f"{client.url} lists {len(cards)} models ({one_line(', '.join(cards), 200)}), and their names do "
            f"not tell which is {model_path}.",
            _OWN_ADDRESS,
        )
    card = cards[found[0]]
    name, most = str(card["id"]), card.get("max_model_len")
    context = most if isinstance(most, int) else None
    if card.get("owned_by") != "sglang":
        return ServedModel(name, found[0], context)
    info = await client.optional("/model_info")
    source, architectures = str(info.get("model_path") or name), info.get("architectures") or []
    return ServedModel(name, source, context, _SGLANG_RESERVE, architectures)


async def _check_tokenizer(client: Client, probe: TokenizerProbe) -> None:
    text, ours = probe
    try:
        theirs = await client.tokenize(text)
    except RequestFailed as error:
        if error.status not in (404, 405):  # a gateway may pass on only the routes below /v1
            raise
        theirs = (await client.prompt_tokens(text))[-len(ours) :]  # SGLang puts a start token before them
    if theirs != ours:
        raise Refusal(
            f"{client.url} tokenizes {text!r} as {theirs}, and the run's tokenizer as {ours}.",
            "Give a server of the model in model.path, with the same tokenizer.",
        )


async def _try_an_answer(client: Client, prompt: list[int]) -> None:
    """The second request stops at the first one's token, and must still give that token."""
    first = await client.answer(Request(prompt, 2))
    try:
        await client.answer(Request(prompt, 2, stop_token_ids=(first.answer[0],)))
    except EmptyAnswer as empty:
        if empty.reason != "stop":
            raise
        raise Refusal(
            f"{client.url} leaves out the token that ends an answer, which a draft has to learn.",
            _OWN_ADDRESS,
        ) from None
