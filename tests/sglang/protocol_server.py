"""A stand-in for SGLang's server, whose requests and replies pass through SGLang's own classes.

It prints its address, and then the fields of each completion request as SGLang understood them.
"""

import json
import sys

from sglang.srt.entrypoints.openai import protocol

from tests.engine.scripted import Script, serving

CONTEXT, RESERVED = 100, 4  # the second for a draft


class Sglang(Script):
    def before(self, path, request):
        if path == "/v1/completions" and len(request["prompt"]) + request["max_tokens"] + RESERVED > CONTEXT:
            return 400

    def reply(self, path, request):
        if path == "/v1/models":
            base = protocol.ModelCard(id="chat", root="chat", max_model_len=CONTEXT)
            adapter = protocol.ModelCard(id="sql", root="/adapters/sql", parent="chat")
            return protocol.ModelList(data=[base, adapter]).model_dump()
        if path == "/model_info":
            return {"model_path": "acme/tiny-1", "architectures": ["LlamaForCausalLM"]}
        if path == "/tokenize":
            asked = protocol.TokenizeRequest(**request)
            tokens = [1] * asked.add_special_tokens + self.tokenize(asked.prompt)
            return protocol.TokenizeResponse(
                tokens=tokens, count=len(tokens), max_model_len=CONTEXT
            ).model_dump()
        asked = protocol.CompletionRequest(**request)
        print(json.dumps(asked.model_dump(exclude_unset=True)), flush=True)
        found = self.choice(asked.model_dump())
        found = found if asked.return_token_ids else {"finish_reason": found["finish_reason"]}
        choice = protocol.CompletionResponseChoice(index=0, text="", **found)
        usage = protocol.UsageInfo()
        return protocol.CompletionResponse(
            id="0", model=asked.model, choices=[choice], usage=usage
        ).model_dump()


if __name__ == "__main__":
    with serving(Sglang()) as url:
        print(url, flush=True)
        sys.stdin.read()
