"""A stand-in for SGLang's chat and completions, whose requests and replies pass through SGLang's own classes.

It prints its address. Before that, SGLang's own logger writes a request into the folder that it is given.
"""

import sys
from dataclasses import dataclass

from aiohttp import web
from sglang.srt.entrypoints.openai import protocol
from sglang.srt.observability.request_logger import RequestLogger

from tests.recorder.servers import ANSWER, PROMPT, standing_in, streaming

SAME = {"id": "a1", "created": 0, "model": "tiny"}


@dataclass
class GenerateReqInput:
    """The fields that the logger reads of SGLang's class, which cannot be imported without torchvision."""

    rid: str
    input_ids: list[int]
    sampling_params: dict
    text = image_data = video_data = audio_data = None


def events(*chunks):
    return [f"data: {chunk.model_dump_json()}\n\n".encode() for chunk in chunks]


async def completions(request):
    asked = protocol.CompletionRequest(**await request.json())
    ids = {"prompt_token_ids": PROMPT, "token_ids": ANSWER} if asked.return_token_ids else {}
    choice = protocol.CompletionResponseStreamChoice(index=0, text="Oak", finish_reason="stop", **ids)
    return await streaming(request, events(protocol.CompletionStreamResponse(choices=[choice], **SAME)))


async def chat(request):
    asked = protocol.ChatCompletionRequest(**await request.json())
    extension = None
    if asked.return_input_ids_in_sglext or asked.return_output_ids_in_sglext:
        extension = protocol.SglExt(
            input_ids=PROMPT if asked.return_input_ids_in_sglext else None,
            output_ids=[ANSWER] if asked.return_output_ids_in_sglext else None,
        )
    if not asked.stream:
        ids = {"prompt_token_ids": PROMPT, "response_token_ids": ANSWER} if asked.return_token_ids else {}
        message = protocol.ChatMessage(role="assistant", content="Oak")
        choice = protocol.ChatCompletionResponseChoice(index=0, message=message, finish_reason="stop", **ids)
        usage = protocol.UsageInfo(completion_tokens=len(ANSWER))
        reply = protocol.ChatCompletionResponse(choices=[choice], usage=usage, sglext=extension, **SAME)
        return web.json_response(text=reply.model_dump_json())
    if asked.return_token_ids:
        print("refused", flush=True)
        return web.json_response({"message": "return_token_ids is not supported with streaming"}, status=400)
    delta = protocol.DeltaMessage(content="Oak")
    choice = protocol.ChatCompletionResponseStreamChoice(index=0, delta=delta, finish_reason="stop")
    chunks = [protocol.ChatCompletionStreamResponse(choices=[choice], **SAME)]
    if extension:
        chunks.append(protocol.ChatCompletionStreamResponse(choices=[], sglext=extension, **SAME))
    return await streaming(request, events(*chunks))


def write_log(folder, level):
    logger = RequestLogger(True, level, "json", [folder])
    request = GenerateReqInput(rid="a1", input_ids=PROMPT * 500, sampling_params={"max_new_tokens": 9})
    facts = {"finish_reason": {"type": "stop"}, "completion_tokens": len(ANSWER)}
    logger.log_received_request(request)
    logger.log_finished_request(request, {"text": "Oak", "output_ids": ANSWER, "meta_info": facts})


if __name__ == "__main__":
    for level in (2, 3):
        write_log(f"{sys.argv[1]}/level{level}", level)
    with standing_in() as server:
        server.handler = lambda request: chat(request) if "chat" in request.path else completions(request)
        print(server.url, flush=True)
        sys.stdin.read()
