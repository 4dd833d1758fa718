"""For llama.cpp: a run as one LoRA file, and a subspace as one for each of its numbers."""

import shlex
from pathlib import Path

import numpy as np

from bbt_ipt.backends.compute import Compute
from bbt_ipt.backends.gguf_tags import Tag, base_file
from bbt_ipt.core import files
from bbt_ipt.core.adaptation import Adapters
from bbt_ipt.core.errors import BbtIptError
from bbt_ipt.core.progress import track
from bbt_ipt.inference.exporting import cards
from bbt_ipt.inference.exporting.export import Export, trying
from bbt_ipt.inference.exporting.gguf_files import GgufLayout, likeliest
from bbt_ipt.models.places import with_factors
from bbt_ipt.store import folders
from bbt_ipt.subspaces.subspace import Subspace
from bbt_ipt.tuning.methods.lora import sharing_weights

_OTHERWISE = "Use --format merged, and convert that folder with llama.cpp's convert_hf_to_gguf.py."
_SLOTS = 4
_CONTEXT_PER_SLOT = 2048
_HALF_PRECISION = 2e-3


def write(export: Export, path: Path) -> None:
    record = export.run.record
    card = path.with_name(f"{path.name}.md")
    export.check_only_weights("gguf")
    if not export.factors:
        raise BbtIptError(f"A {record.method} run has no LoRA. Export a run of ist, or use --format merged.")
    taken = next((one for one in (path, card) if one.exists()), None)
    if taken:
        raise BbtIptError(f"{taken} already exists. Give --out the name of a new file.")
    layout = GgufLayout(export.model.model.config, _OTHERWISE)
    tag = Tag(of=record.checksum, likeliest=likeliest(export.model, record.model.chat_frame))
    with files.replacing(path) as scratch:
        with trying("llama.cpp", _OTHERWISE):
            layout.write(scratch, export.factors, tag)
            twin = with_factors(
                sharing_weights(export.as_users_load_it.model), layout.read(scratch, list(export.factors))
            )
            export.check_same(export.like_the_model(twin))
        files.write_text(card, cards.of_weights(export, "gguf", path.name))


def write_basis(subspace: Subspace, folder: Path, compute: Compute) -> str:
    """Returns the command that starts the server."""
    if subspace.kind != "lora":
        raise BbtIptError(
            f"{subspace.name} is a subspace of {subspace.kind}s, which are no sum of plain LoRAs. "
            "`bbt-ipt msf styles` learns one that is."
        )
    folders.check_free(folder)
    model = compute.local(subspace.model.name)
    subspace.check_model(model.info)
    layout = GgufLayout(model.model.config, "Search locally, and export the run with --format merged.")
    names = [f"z{number:03}.gguf" for number in range(subspace.dim)]
    marks = likeliest(model, subspace.model.chat_frame)
    with folders.filling(folder) as scratch, track("Writing the basis", len(names)) as update:
        for number, name in enumerate(names):
            one = subspace.decode(np.eye(subspace.dim)[number, None])
            assert isinstance(one, Adapters)
            with trying("llama.cpp", "Search locally."):
                factors = one.factors()
                layout.write(scratch / name, factors, Tag(of=subspace.checksum, number=number, likeliest=marks))
                for place, pair in layout.read(scratch / name, list(factors)).items():
                    for ours, theirs in zip(factors[place], pair, strict=True):
                        np.testing.assert_allclose(theirs, ours, _HALF_PRECISION, 1e-6)
            update(number + 1, "")
    # At the scale 0, so that a client which sends no scales gets the untuned model.
    options = f"-np {_SLOTS} -c {_SLOTS * _CONTEXT_PER_SLOT} --cache-ram 0"
    loras = shlex.quote(",".join(f"{folder / name}:0" for name in names))
    return f"llama-server -m {base_file(subspace.model.name)} {options} --lora-scaled {loras}"
