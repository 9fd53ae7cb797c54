import pytest
from support import SMALL_MODEL


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A real architecture and tokenizer with a few random weights, for tests of all but learning."""
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("tiny")
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(SMALL_MODEL, **shape)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMALL_MODEL).save_pretrained(folder)
    return str(folder)
