import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bert_jax.heads import question_answering as spans
from bert_jax.heads.tagger import word_windows


@given(st.integers(1, 80), st.integers(8, 30), st.integers(1, 40), st.data())
def test_every_token_is_in_a_window_and_can_be_the_answer(tokenizer, size, length, stride, data):
    context = spans.tokenize_context(tokenizer, "\ufeff \n" + "x\n " * size)
    windows = spans.make_windows(tokenizer, [7, 8], context, length, stride)
    assert {i for w in windows for i in range(w.start, w.stop)} == set(range(size))
    assert max(len(w.example.ids) for w in windows) <= length

    start = 3 + 3 * data.draw(st.integers(0, size - 1))
    logits = np.zeros((len(windows), length, 2))
    for w, window in enumerate(windows):
        logits[w, spans.answer_places(window, context, start, start + 1), [0, 1]] = 5
    best = spans.best_spans(context, windows, logits, 3, 30)[0]
    assert (best.text, best.start, best.end, best.logit) == ("x", start, start + 1, 10)


def test_there_is_an_answer_when_every_top_logit_is_outside_the_context(tokenizer):
    context = spans.tokenize_context(tokenizer, " a  Cafe\u0301 b")
    windows = spans.make_windows(tokenizer, [7] * 30, context, 64, 64)
    logits = np.zeros((1, 64, 2))
    logits[0, :32], logits[0, 33, 0], logits[0, 36, 1] = 99, 1, 1
    found = spans.best_spans(context, windows, logits, 20, 4)
    assert found[0].text == "Cafe\u0301"
    assert len({span.text for span in found}) == len(found) > 10
    assert all(context.text[s.start : s.end] == s.text != "a  Cafe\u0301" for s in found)


def test_an_answer_starts_only_where_its_token_has_most_context(tokenizer):
    context = spans.tokenize_context(tokenizer, "a b c d e f g")
    windows = spans.make_windows(tokenizer, [7], context, 9, 2)  # a to e, and c to g.
    logits = np.zeros((2, 9, 2))
    logits[0, 7], logits[1, 6] = 9, 1  # "e" at the edge of the first; "f" in the second.
    assert spans.best_spans(context, windows, logits, 1, 1)[0].text == "f"
    assert spans.answer_places(windows[0], context, 8, 11) == (0, 0)


@pytest.mark.parametrize("context", [0, 4])
@given(st.lists(st.lists(st.integers(0, 25), min_size=1, max_size=12), min_size=1, max_size=5))
def test_every_word_is_tagged_once_at_its_first_piece(tokenizer, context, sizes):
    numbers = iter(range(100, 1000))
    sentences = [[[next(numbers), *[9] * n][:n] for n in sentence] for sentence in sizes]
    windows = list(word_windows(tokenizer, sentences, 20, context))
    firsts = [word[0] if word else tokenizer.unk_id for sentence in sentences for word in sentence]
    assert [i for example, places in windows for i in example.ids[places]] == firsts
    assert max(len(example.ids) for example, _ in windows) <= 20


def test_a_window_shows_the_sentences_around_it(tokenizer):
    sentences = [[[i], [i], [i]] for i in range(10, 15)]
    example, places = list(word_windows(tokenizer, sentences, 9, 2))[1]
    assert (example.ids[1:-1].tolist(), places.tolist()) == (
        [10, 10, 11, 11, 11, 12, 12],
        [3, 4, 5],
    )
    assert [len(e.ids) for e, _ in word_windows(tokenizer, sentences, 64, 0)] == [5] * 5
