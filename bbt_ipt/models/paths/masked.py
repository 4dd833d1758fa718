"""Fast path for BERT and RoBERTa: the stock model's layers, called on packed rows."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from bbt_ipt.models.encoding import Encoded
from bbt_ipt.models.paths.answers import AnswerScorer
from bbt_ipt.models.paths.base import ScoringPath, activate
from bbt_ipt.models.paths.packing import Answers, Contexts, Step, id_tensor


class _Batch(NamedTuple):
    contexts: Contexts
    readers: Tensor
    scorer: AnswerScorer


class BertPath(ScoringPath):
    def size(self, row: Encoded, prompt_length: int, shared: int) -> int:
        return prompt_length + len(row.context)

    def prepare(self, rows: Sequence[Encoded], prompt_length: int, shared: int, width: int) -> _Batch:
        contexts = Contexts(rows, prompt_length, self.device)
        readers: list[int] = []
        answers: Answers = []
        for start, row in zip(contexts.layout.starts, rows, strict=True):
            lengths = {len(answer) for answer in row.answers}
            answers.append(
                [
                    [Step(len(readers) + i, token, 1 / len(ids), len(lengths) > 1) for i, token in enumerate(ids)]
                    for ids in row.answers
                ]
            )
            readers += [start + prompt_length + row.first_mask + i for i in range(max(lengths))]
        return _Batch(contexts, id_tensor(readers, self.device), AnswerScorer(answers, width, self.device))

    def score(self, prompts: Tensor, batch: _Batch) -> Tensor:
        embeddings, layers = self.model.base_model.embeddings, self.model.base_model.encoder.layer
        contexts, layout = batch.contexts, batch.contexts.layout
        first_position = getattr(embeddings, "padding_idx", -1) + 1  # RoBERTa counts from after its padding id
        offsets = embeddings.position_embeddings.weight[first_position : first_position + layout.width]
        offsets = offsets + embeddings.token_type_embeddings.weight[0]
        apart = (
            embeddings.LayerNorm(prompts + offsets[: prompts.shape[1]]),
            embeddings.LayerNorm(embeddings.word_embeddings(contexts.ids) + offsets[contexts.token_positions]),
        )
        x, mask = contexts.join(*apart), layout.key_mask(len(prompts), prompts.dtype)
        for number, layer in enumerate(layers):
            own, out = layer.attention.self, layer.attention.output
            qkv = [part(x) if number else contexts.join(*map(part, apart)) for part in (own.query, own.key, own.value)]
            mixed = layout.attend(qkv, own.attention_head_size, mask)
            if layer is layers[-1]:
                x, mixed = x.index_select(1, batch.readers), mixed.index_select(1, batch.readers)
            x = out.LayerNorm(out.dense(mixed).add_(x))
            wide = activate(layer.intermediate.dense(x), layer.intermediate.intermediate_act_fn)
            x = layer.output.LayerNorm(layer.output.dense(wide).add_(x))
        if hasattr(self.model, "cls"):
            head = self.model.cls.predictions
            x = head.transform(x)
        else:
            head = self.model.lm_head
            x = head.layer_norm(F.gelu(head.dense(x)))
        return batch.scorer(x, head.decoder.weight, head.decoder.bias)
