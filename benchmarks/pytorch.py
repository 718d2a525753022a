"""Real PyTorch checkpoints: `check` against PyTorch, and `profile` against a run on SPU.

    python -m benchmarks.pytorch modernbert mpnet dinov2 resnet whisper
    python -m benchmarks.pytorch resnet --steps profile spu

The step "profile" estimates bytes and memory, so take it first. The exit status is 1 if a model misses its mark.
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import matplotlib.cbook
import numpy as np
import torch
import transformers
from PIL import Image

import mpc_approx
from mpc_approx.analysis.quality.measures import Criteria

STEPS = ("profile", "check", "spu")
MAX_ESTIMATE_ERROR = 0.05


def sentence(name):
    return transformers.AutoTokenizer.from_pretrained(name)("Paris is in France.", return_tensors="pt").input_ids


def photograph(_name):
    """At 224 pixels, normalised as for ImageNet."""
    image = Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg")).resize((224, 224))
    pixels = (np.asarray(image) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None]


def sound(name):
    """Three seconds of a gliding vowel in faint noise. Whisper pads every input to thirty."""
    seconds = np.arange(48_000) / 16_000
    voice = sum(np.sin(2 * np.pi * overtone * (120 + 20 * seconds) * seconds) / overtone for overtone in range(1, 12))
    wave = 0.1 * voice * np.sin(2 * np.pi * seconds) ** 2 + 1e-3 * np.random.default_rng(0).normal(size=len(seconds))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    return extractor(wave, sampling_rate=16_000, return_tensors="pt").input_features


class Job(NamedTuple):
    name: str
    kind: str
    example: Callable
    output: str
    submodule: str = ""
    policy: mpc_approx.Policy | str = "default"


JOBS = {
    "modernbert": Job("answerdotai/ModernBERT-base", "AutoModelForMaskedLM", sentence, "logits"),
    "mpnet": Job("sentence-transformers/all-mpnet-base-v2", "AutoModel", sentence, "last_hidden_state"),
    "dinov2": Job("facebook/dinov2-small", "AutoModel", photograph, "pooler_output"),
    "resnet": Job("microsoft/resnet-50", "AutoModelForImageClassification", photograph, "logits"),
    # Most outputs of the two GELUs in Whisper's stem are small, and the default fit is too coarse for them.
    "whisper": Job(
        "openai/whisper-tiny", "AutoModel", sound, "last_hidden_state", "encoder", mpc_approx.Policy(gelu="precise")
    ),
}


def verdict(metrics):
    (judgement,) = metrics.judgements
    return f"{judgement.measure} {judgement.value:.2g} (at most {judgement.threshold:g})"


def measure(job, steps, policy):
    """Prints the figures, and returns whether all were within their bounds."""
    module = getattr(transformers, job.kind).from_pretrained(job.name).get_submodule(job.submodule)
    policy = policy or job.policy
    example, is_logits, passes = job.example(job.name), job.output == "logits", True
    with torch.no_grad():
        expected = module(example)[job.output].numpy()
    function, weights = mpc_approx.from_torch(module, example)
    x = example.numpy()
    print(f"{job.name}, on an input of shape {x.shape}", flush=True)

    def forward(weights, x):
        return function(weights, x)[job.output]

    costs = mpc_approx.profile(forward, weights, x, policy=policy).patched
    estimate, memory = costs.total, costs.peak_memory_bytes / 2**30
    print(f"  profile: {estimate.bytes / 1e6:,.1f} MB, {estimate.messages:,.0f} messages, {memory:.1f} GiB", flush=True)
    print(f"  remaining: {'; '.join(costs.remaining) or 'nothing'}", flush=True)
    if "check" in steps:
        result = mpc_approx.check(forward, weights, x, policy=policy, reference=lambda _: expected, logits=is_logits)
        for stage, metrics in list(result.stages.items())[1:]:
            print(f"  check, {stage}: {verdict(metrics)}", flush=True)
        for fault in result.faults:
            print(f"  {fault}", flush=True)
        passes &= result.ok
    if "spu" in steps:
        shared, run = mpc_approx.prepare(forward, weights, x, policy=policy)
        with mpc_approx.Session() as session:
            arguments = session.share(shared), session.share(x)
            program = session.compile(run, *arguments)
            before, start = session.cost, time.perf_counter()
            result = session.run(program, *arguments)
            sent, messages = session.cost.bytes - before.bytes, session.cost.messages - before.messages
            seconds = time.perf_counter() - start
            metrics = Criteria(logits=is_logits).measure([expected], [session.reveal(result)])
        errors = estimate.bytes / sent - 1, estimate.messages / messages - 1
        print(f"  SPU: {sent / 1e6:,.1f} MB, {messages:,.0f} messages, {seconds:.1f} s, {verdict(metrics)}")
        print(f"  profile is off by {errors[0]:+.1%} in bytes and {errors[1]:+.1%} in messages", flush=True)
        passes &= metrics.passes and max(map(abs, errors)) <= MAX_ESTIMATE_ERROR
    return passes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=JOBS)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--policy", help="a preset, instead of the job's own policy")
    arguments = parser.parse_args()
    results = [measure(JOBS[key], arguments.steps, arguments.policy) for key in arguments.models]
    return 0 if all(results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
