import pytest
import torch
from tiny_model import START, byte_tokenizer

from lineal.tools.evaluation.text import read_text, token_windows

TEXT = "Première ligne, 二行目.\nThe second line.\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [("utf-8", ""), *((name, "\ufeff") for name in ("utf-8", "utf-16-le", "utf-16-be"))],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, mark, newline):
    path = tmp_path / "text"
    path.write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert read_text(path) == TEXT


def test_a_legacy_encoding_is_refused_rather_than_guessed(tmp_path):
    path = tmp_path / "text"
    path.write_bytes("Première ligne".encode("cp1252"))
    with pytest.raises(ValueError, match="save it as UTF-8"):
        read_text(path)


def test_windows_hold_the_text_in_order_each_after_the_start_token():
    tokenizer, text = byte_tokenizer(), "abcdefghijklmnopqrstuvwxyz" * 4
    windows = token_windows(text, tokenizer, tokens=40, length=16)
    assert [len(window) for window in windows] == [16, 16, 8]
    assert [window[0] for window in windows] == [START] * 3
    body = torch.cat([window[1:] for window in windows]).tolist()
    assert body == tokenizer.encode(text[:37], add_special_tokens=False)


def test_a_tokenizer_that_adds_no_start_token_gets_none():
    tokenizer, text = byte_tokenizer(adds_start=False), "abcdefghijklmnopqrst"
    windows = token_windows(text, tokenizer, tokens=1000, length=16)
    assert torch.cat(windows).tolist() == tokenizer.encode(text)


def test_a_last_window_with_nothing_to_predict_is_dropped():
    windows = token_windows("a" * 17, byte_tokenizer(adds_start=False), tokens=1000, length=16)
    assert [len(window) for window in windows] == [16]
