"""A small tokenizer of Kimi's kind: remote code over tiktoken, with no offsets and defaults of its own."""

import base64
import json

SPECIAL = [
    *("[BOS]", "[EOS]", "<|im_end|>", "<|im_user|>", "<|im_assistant|>", "<|im_system|>", "<|im_middle|>"),
    *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>", "<think>", "</think>"),
]
RANKS = [bytes([byte]) for byte in range(256)] + [b"\n\n", b"th"]
IDS = {token: len(RANKS) + index for index, token in enumerate(SPECIAL)}
VOCAB_SIZE = len(RANKS) + len(SPECIAL)  # 272, as in the tiny Llama

# Like Kimi's, it opens <think> in the generation prompt, shows reasoning only while a chain of tool calls
# is unfinished, and names a tool call by its id alone.
TEMPLATE = """
{%- set state = namespace(finished=-1) -%}
{%- for m in messages if m.role == 'assistant' and not m.tool_calls -%}
  {%- set state.finished = state.finished + 1 -%}
{%- endfor -%}
{%- if tools -%}
  <|im_system|>tool_declare<|im_middle|>{{ tools_ts_str or tools | tojson }}<|im_end|>
{%- endif -%}
{%- for m in messages -%}
  <|im_{{ 'system' if m.role == 'tool' else m.role }}|>{{ m.role }}<|im_middle|>
  {%- if m.role == 'assistant' -%}
    <think>{{ m.reasoning_content if state.finished < 0 and thinking is not false }}</think>
    {%- if not m.tool_calls %}{% set state.finished = state.finished - 1 %}{% endif -%}
  {%- elif m.role == 'tool' -%}
    {{ m.tool_call_id }} gave:
  {%- endif -%}
  {{ m.content }}
  {%- if m.tool_calls -%}
    <|tool_calls_section_begin|>
    {%- for call in m.tool_calls -%}
      <|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>{{ call.function.arguments | tojson -}}
      <|tool_call_end|>
    {%- endfor -%}
    <|tool_calls_section_end|>
  {%- endif -%}
  <|im_end|>
{%- endfor -%}
{%- if add_generation_prompt -%}
  <|im_assistant|>assistant<|im_middle|><think>{{ '</think>' if thinking is false }}
{%- endif -%}
"""

CODE = r"""
import base64

import tiktoken
from transformers import PreTrainedTokenizer


class SmallTikTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file, added_tokens_decoder, **kwargs):
        with open(vocab_file) as lines:
            ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}
        special = {str(token): int(number) for number, token in added_tokens_decoder.items()}
        self.model = tiktoken.Encoding(
            "small", pat_str=r" ?\w+| ?[^\s\w]+|\s+", mergeable_ranks=ranks, special_tokens=special
        )
        self.numbers = {token.decode("latin-1"): rank for token, rank in ranks.items()} | special
        self.names = {number: name for name, number in self.numbers.items()}
        super().__init__(added_tokens_decoder=added_tokens_decoder, special_tokens_pattern="none", **kwargs)

    @property
    def vocab_size(self):
        return self.model.n_vocab

    def get_vocab(self):
        return dict(self.numbers)

    def encode(self, text, **kwargs):
        return super().encode(text, **kwargs) if kwargs else self.model.encode(text, allowed_special="all")

    def decode(self, token_ids, **kwargs):
        token_ids = [token_ids] if isinstance(token_ids, int) else token_ids
        return super().decode(token_ids, **kwargs) if kwargs else self.model.decode(token_ids)

    def _tokenize(self, text, **kwargs):
        return [self.names[number] for number in self.encode(text)]

    def _convert_token_to_id(self, token):
        return self.numbers.get(token)

    def _convert_id_to_token(self, index):
        return self.names[index]

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens).encode("latin-1").decode(errors="replace")

    def apply_chat_template(
        self, conversation, tools=None, tokenize=False, add_generation_prompt=True, thinking=True, **kwargs
    ):
        if tools:
            kwargs["tools_ts_str"] = " ".join(f"type {tool['function']['name']};" for tool in tools)
        return super().apply_chat_template(
            conversation,
            tools=tools,
            tokenize=tokenize,
            add_generation_prompt=add_generation_prompt,
            thinking=thinking,
            **kwargs,
        )
"""


def save_tiktoken_tokenizer(folder, template=TEMPLATE):
    """Write it into a model's folder, in place of any other tokenizer. It needs `trust_remote_code`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").unlink(missing_ok=True)
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(RANKS)]
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenization_small.py").write_text(CODE)
    (folder / "chat_template.jinja").write_text(template)
    config = {
        "tokenizer_class": "SmallTikTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_small.SmallTikTokenizer", None]},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "added_tokens_decoder": {
            number: {"content": token, "special": "think" not in token and "tool" not in token}
            for token, number in IDS.items()
        },
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
