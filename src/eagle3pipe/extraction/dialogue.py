"""A sample's conversation with the target, turn by turn, whichever server writes it."""

from collections.abc import Callable

from eagle3pipe.engine.client import Request, RequestFailed
from eagle3pipe.samples import CannotGoOn, Sample, Tokens
from eagle3pipe.store.answers import Answer, CutOff, WrittenTurn
from eagle3pipe.store.split import Split
from eagle3pipe.system.files import fingerprint

NextPrompt = Callable[[Sample, list[list[int]]], list[int] | None]


class Dialogue:
    """Answer its `request` with `add` until there is none. A turn that is cut off ends the conversation."""

    def __init__(self, split: Split, sample: Sample, next_prompt: NextPrompt) -> None:
        self._split = split
        self._sample = sample
        self._next_prompt = next_prompt
        self._turns: list[WrittenTurn] = []
        self._cut_off = CutOff.NO
        self.sequences: list[Tokens] = []  # the newest turn is in the last
        self.request = self._request_for(sample.input_ids)
        if self.request is None:
            most = split.sampling.max_length
            raise RequestFailed(f"the prompt leaves no room for an answer in {most} tokens")

    @property
    def earlier_turn(self) -> WrittenTurn | None:
        """What a server has answered to the request in a run that ended before this sample was stored."""
        assert self.request is not None
        return self._split.answers.turns.get(self._sample.id, self.request.prompt)

    def add(self, turn: WrittenTurn) -> None:
        """After the last turn, the answer goes to the split's store."""
        assert self.request is not None
        prompt = self.request.prompt
        sequences = self.sequences
        mask = [0] * len(prompt) + [1] * len(turn.answer)
        if sequences and prompt[: len(sequences[-1].input_ids)] == sequences[-1].input_ids:
            earlier = sequences.pop().loss_mask  # the template kept its history, so it stays one sequence
            mask[: len(earlier)] = earlier
        sequences.append(Tokens(prompt + turn.answer, mask))
        self._turns.append(turn)
        self.request = None
        if turn.cut_off:
            self._cut_off = self._split.sampling.limit_met_by(turn.answer)
        elif self._sample.conversation is not None:
            self._go_on()
        if self.request is None:
            servers = {each.server for each in self._turns if each.server}
            self._split.answers.add(self._sample.id, Answer(sequences, self._cut_off), servers)

    def _go_on(self) -> None:
        try:
            prompt = self._next_prompt(self._sample, [each.answer for each in self._turns])
        except CannotGoOn:
            self._cut_off = CutOff.BY_TEMPLATE
            return
        if prompt is not None:
            self.request = self._request_for(prompt)
            self._cut_off = CutOff.NO if self.request else CutOff.NO_ROOM

    def _request_for(self, prompt: list[int]) -> Request | None:
        sampling = self._split.sampling
        if len(prompt) >= sampling.max_length:
            return None
        seed = int(fingerprint([sampling.seed, self._sample.id, len(self._turns)]), 16) % 2**31
        stop = tuple(self._split.samples.stop_token_ids)
        return Request(prompt, sampling.room_after(prompt), sampling.temperature, sampling.top_p, seed, stop)
