import io

from rich.console import Console

from eagle3pipe.manage.inspect import show_samples
from tests.data.examples import turns


def shown(prepare, row, **options):
    console = Console(file=io.StringIO(), **options)
    show_samples(prepare([row]), prepare.chat, console)
    return console.file.getvalue()


def test_supervised_text_is_coloured_on_a_terminal(chatml):
    text = shown(chatml, turns("Q", "A"), force_terminal=True, color_system="standard", no_color=False)
    assert "assistant\n\x1b[30;42mA<|im_end|>\x1b[0m" in text


def test_users_text_stays_text(chatml):
    text = shown(chatml, turns("[/bold] :cat: \x1b[2J\r\x9b", "[red]A"), color_system=None)
    assert "[/bold] :cat: \\x1b[2J\\r\\x9b" in text and "\x1b" not in text
    assert "⟦[red]A<|im_end|>⟧" in text
