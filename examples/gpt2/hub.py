"""Gets GPT-2 from huggingface.co. Run by itself, it fills the cache if it can."""

from pathlib import Path

import huggingface_hub

MODEL = "openai-community/gpt2"
FILES = ("config.json", "tokenizer.json", "model.safetensors")
DOWNLOAD_SIZE = "550 MB"
PROBE_SECONDS = 5


class UnavailableError(Exception):
    """The model is not in the cache, and the hub did not deliver it."""


def cached_model() -> Path | None:
    """The folder that holds FILES, if the cache has them all."""
    paths = [huggingface_hub.try_to_load_from_cache(MODEL, name) for name in FILES]
    folders = [Path(path).parent for path in paths if isinstance(path, str)]
    return folders[0] if len(folders) == len(FILES) else None


def fetch_model() -> Path:
    """The folder that holds FILES, which are downloaded unless the cache has them."""
    if folder := cached_model():
        return folder
    try:
        # A download retries for minutes where one small request fails in seconds.
        url = huggingface_hub.hf_hub_url(MODEL, FILES[0])
        huggingface_hub.get_hf_file_metadata(url, timeout=PROBE_SECONDS)
        print(f"Downloading {MODEL} from huggingface.co (about {DOWNLOAD_SIZE}).", flush=True)
        paths = [huggingface_hub.hf_hub_download(MODEL, name) for name in FILES]
    except Exception as error:  # The client lets the errors of its HTTP libraries through.
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise UnavailableError(f"Cannot get {MODEL} from huggingface.co: {reason}") from error
    return Path(paths[0]).parent


if __name__ == "__main__":
    try:
        fetch_model()
    except UnavailableError as unavailable:
        print(unavailable)
