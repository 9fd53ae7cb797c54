"""`envyard`, with a transformers model in vLLM's place under TRL's own colocated and server code.

Usage: vllm_stand_in.py MODEL PORT ARGS... Each batch is logged to calls.jsonl. A server gets its weights by
a call where the real one uses NCCL.
"""

import json
import os
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace as Fields
from unittest.mock import MagicMock

import torch
import transformers


class LLM:
    def __init__(self, model, max_model_len=None, **_):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.longest = max_model_len or 8192
        self.llm_engine = MagicMock()
        self.llm_engine.model_executor.driver_worker.model_runner.model.load_weights = self.load_weights

    def load_weights(self, named):
        assert not self.model.load_state_dict(dict(named), strict=False).unexpected_keys

    def reset_prefix_cache(self):
        pass

    def generate(self, prompts, sampling_params, use_tqdm=False):
        call = {"size": len(prompts), **vars(sampling_params)}
        with open("calls.jsonl", "a") as log:
            print(json.dumps(call), file=log)
        return [self._one(prompt["prompt_token_ids"], sampling_params) for prompt in prompts]

    @torch.no_grad()
    def _one(self, prompt, settings):
        assert len(prompt) + settings.max_tokens <= self.longest and settings.n == 1
        ids, logprobs = [], []
        while len(ids) < settings.max_tokens and not set(ids) & set(settings.stop_token_ids):
            logits = self.model(torch.tensor([prompt + ids]), logits_to_keep=1).logits[0, -1]
            chances = (logits / (settings.temperature or 1)).log_softmax(-1)
            ids.append(int(torch.multinomial(chances.exp(), 1) if settings.temperature else chances.argmax()))
            logprobs.append({ids[-1]: Fields(logprob=float(chances[ids[-1]]), rank=1)})
        return Fields(prompt_token_ids=prompt, outputs=[Fields(token_ids=ids, logprobs=logprobs)])


def serve(llm, port):
    def choice(result):
        [output] = result.outputs
        chances = [entry.logprob for each in output.logprobs for entry in each.values()]
        tokens = [f"token_id:{token}" for token in output.token_ids]
        logprobs = {"tokens": tokens, "token_logprobs": chances, "top_logprobs": [None] * len(tokens)}
        return {
            "prompt_token_ids": result.prompt_token_ids,
            "token_ids": output.token_ids,
            "logprobs": logprobs,
        }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            config = {"model_config": {"logprobs_mode": "processed_logprobs"}}
            self.answer({"data": [{"id": "model"}], "vllm_config": config})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
            prompts = [{"prompt_token_ids": ids} for ids in body.pop("prompt", ())]
            self.answer({"choices": [*map(choice, llm.generate(prompts, Fields(**body)))] if body else []})

        def answer(self, value):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

    server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()


def install():
    site = Path(tempfile.mkdtemp(dir="."), "vllm-0.27.0.dist-info")
    site.mkdir()
    (site / "METADATA").write_text("Name: vllm\nVersion: 0.27.0\n")
    sys.path.append(str(site.parent))
    for name in ("", ".sampling_params", ".utils.network_utils", ".distributed.weight_transfer.nccl_engine"):
        module = sys.modules[f"vllm{name}"] = MagicMock(LLM=LLM, SamplingParams=Fields)
        module.__spec__, module.__version__ = ModuleSpec(f"vllm{name}", None), "0.27.0"


if __name__ == "__main__":
    model, port = sys.argv.pop(1), int(sys.argv.pop(1))
    install()
    if port and os.environ.get("RANK", "0") == "0":
        from trl.generation.vllm_client import VLLMClient

        served = LLM(model, 80)
        serve(served, port)
        VLLMClient.init_communicator = lambda *_, **__: None
        VLLMClient.update_named_params = lambda _, metadata, named: served.load_weights(named)

    from envyard.cli import main

    main()
