"""Lets MMEngine load weights from Hugging Face, as ``hf://timm/resnet18.a1_in1k``."""

from mmengine.runner import CheckpointLoader

from mmext.core.errors import naming_missing_packages

SCHEME = 'hf://'


def download(path: str) -> str:
    """The file in Hugging Face's cache. A repository's name may be followed by a file's."""
    owner, _, rest = path.removeprefix(SCHEME).partition('/')
    repository, _, file = rest.partition('/')
    with naming_missing_packages(path):
        import safetensors  # noqa: F401  (The file would be of no use without it.)
        from huggingface_hub import hf_hub_download
    return hf_hub_download(f'{owner}/{repository}', file or 'model.safetensors')


@CheckpointLoader.register_scheme(SCHEME, force=True)
def load_from_hub(path: str, map_location: object = None) -> dict:
    file = download(path)
    from safetensors.torch import load_file

    return load_file(file)
