"""A Llama draft with a window beside a small Kimi, whose cache is of another kind, in the official vLLM."""

from tests.gpu.cards import needs_gpu_and_vllm
from tests.gpu.test_served_check import serve_right_and_wrong

pytestmark = needs_gpu_and_vllm

# Every context is several windows long. Keys and values take what they do on one of Kimi's eight cards.
WINDOWED = ["draft.window=16", "draft.kv_heads=1", "draft.head_dim=128", "evaluate.temperature=0"]


def test_it_is_served_as_replayed_and_is_not_once_its_window_is_taken_away(tmp_path, prefect):
    story = serve_right_and_wrong(
        tmp_path, WINDOWED, lambda config: config["transformer_layer_config"].pop("layer_types")
    )
    served = story.figures["served"]
    print("right:", served["agreement"], served["acceptance_length"], story.figures["acceptance_length"])
    print("without the window:", story.wrong["agreement"], story.wrong["acceptance_length"])
    assert served["agrees"] and served["acceptance_length"] > 1.3
    assert story.wrong["agreement"]["verdict"] == "disagrees"
