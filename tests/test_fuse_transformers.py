"""`kernels.fuse` on transformers' decoders, each beside a copy that was left alone."""

import copy
import inspect
import subprocess
import sys
from collections import Counter
from functools import wraps

import pytest
import torch
from op_table import Recorder, backend, close, launched  # noqa: F401
from small_decoders import VOCABULARY, batch, decoder
from torch import nn

import op_by_op as kernels
from op_by_op.models import fusing

transformers = pytest.importorskip("transformers")
SWAPS = {
    "linear_cross_entropy": 1, "embedding": 1, "add_rms_norm": 2, "rope": 2, "swiglu": 2,
    "rms_norm": 5,
}  # fmt: skip


def pair(*args, **settings):
    model = decoder(*args, **settings)
    twin = copy.deepcopy(model)
    kernels.fuse(model)
    return model, twin


def step(model, **inputs):
    """The loss and the gradients."""
    model.zero_grad()
    loss = model(**{"input_ids": batch(), "labels": batch()} | inputs).loss
    loss.backward()
    return loss, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def operators(model, **inputs):
    """Count our forward operators in one call."""
    with Recorder() as recorder:
        model(batch(), **{"labels": batch()} | inputs)
    names = [func.name() for func, _ in recorder.calls if func.namespace == "op_by_op"]
    return Counter(name.split("::")[1].split(".")[0] for name in names)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {"tie_word_embeddings": True, "mlp_bias": True}),
        ("Mistral", {"sliding_window": 3}),
        ("Qwen2", {"attn_implementation": "eager"}),
        ("Qwen3", {"use_cache": False}),
    ],
)
def test_each_family_trains_as_its_twin(family, settings):
    model = decoder(family, **settings)
    twin, parameters = copy.deepcopy(model), list(model.parameters())
    report = kernels.fuse(model)
    assert Counter(report.swapped.values()) == SWAPS | {"rms_norm": 9 if family == "Qwen3" else 5}
    assert all(name.endswith(("_proj", "lm_head")) for name in report.left)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == list(twin.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(twin.forward)
    assert operators(model) == {
        "embedding_forward": 1, "norm_forward": 7 if family == "Qwen3" else 3, "rope_rotate": 4,
        "add_norm_forward": 2, "swiglu": 2, "linear_cross_entropy_forward": 1,
    }  # fmt: skip
    close(step(model), step(twin))
    report.undo()
    assert not operators(model) and model(batch(), labels=batch()).logits is not None


def test_padding_positions_and_the_options_of_the_loss():
    model, twin = pair()
    tokens = batch()
    mask = (torch.arange(7, device=tokens.device) >= tokens.new_tensor([[0], [3]])).long()
    labels = tokens.masked_fill(mask == 0, -100)
    for inputs in [
        {"attention_mask": mask, "labels": labels, "position_ids": mask.cumsum(1) * 3},
        {"num_items_in_batch": 29},
        {"num_items_in_batch": torch.tensor(29), "shift_labels": labels},
        {"ignore_index": int(tokens[0, 3])},
        {"logits_to_keep": 3, "labels": tokens[:, -3:]},
    ]:
        close(step(model, **inputs), step(twin, **inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_with_no_labels_the_loss_is_nan_and_the_gradients_are_zero(dtype):
    model, _ = pair(num_hidden_layers=1)
    loss, gradients = step(model.to(dtype), labels=torch.full_like(batch(), -100))
    assert loss.isnan() and not any(gradient.any() for gradient in gradients.values())


def test_in_bfloat16_the_logits_gradient_is_rounded_where_pytorch_rounds_it():
    model, twin = (each.bfloat16() for each in pair(num_hidden_layers=0))
    for each in (model, twin):
        nn.init.zeros_(each.lm_head.weight)
        nn.init.ones_(each.model.embed_tokens.weight)
        nn.init.ones_(each.model.norm.weight)
    ours, theirs = (step(each)[1]["lm_head.weight"] for each in (model, twin))
    assert ours.any() and torch.equal(ours, theirs)


def test_only_training_with_labels_drops_the_logits():
    (model, twin), tokens = pair(), batch()
    ours, theirs = (m(tokens, labels=tokens, output_hidden_states=True) for m in (model, twin))
    assert type(ours) is type(theirs) and set(theirs) - set(ours) == {"logits"}
    close(ours.hidden_states, theirs.hidden_states)
    loss, logits, _ = model(tokens, labels=tokens, return_dict=False)
    assert logits is None and loss == ours.loss
    close(model(tokens).logits, theirs.logits)
    evaluated = model.eval()(tokens, labels=tokens)
    close((evaluated.loss, evaluated.logits), (theirs.loss, theirs.logits))


def test_generate_and_save_pretrained(tmp_path):
    model, twin = pair("Qwen3")
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    assert torch.equal(*(m.eval().generate(batch(), **options) for m in (model, twin)))
    for name, each in [("ours", model), ("theirs", twin)]:
        each.save_pretrained(tmp_path / name)
    ours, theirs = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}
        for name in ("ours", "theirs")
    )
    assert ours == theirs and "model.safetensors" in ours


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
@pytest.mark.parametrize(
    ("weights", "autocast"),
    [(torch.float32, True), (torch.bfloat16, True), (torch.bfloat16, False)],
)
def test_sixteen_bits_are_as_near_to_float32_as_the_twin(family, weights, autocast):
    model, twin = (each.to(weights) for each in pair(family))
    exact_loss, exact = step(copy.deepcopy(twin).float())
    with torch.autocast(kernels.device().type, torch.bfloat16, enabled=autocast):
        ours, theirs = (
            m(batch(), labels=batch(), output_hidden_states=True) for m in (model, twin)
        )
    assert [h.dtype for h in ours.hidden_states] == [h.dtype for h in theirs.hidden_states]
    assert ours.loss.dtype == torch.float32 and abs(ours.loss - exact_loss) < 0.02

    def error(output, model):
        output.loss.backward()
        return sum(
            (p.grad - exact[n]).norm() / exact[n].norm() for n, p in model.named_parameters()
        )

    assert error(ours, model) < 1.5 * error(theirs, twin)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_still_recomputes(reentrant):
    model, twin = pair(use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    seen = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: seen.append(1))
    assert operators(model)["swiglu"] == 2
    seen.clear()
    close(step(model), step(twin))
    assert len(seen) == 2


def test_it_compiles_whole():
    model, twin = pair("Qwen3", num_hidden_layers=1)
    with launched() as eager:
        step(model)
    model.compile(fullgraph=True, backend="aot_eager")
    with launched() as compiled:
        close(step(model), step(twin))
    assert len(compiled) == len(eager) > 0


def test_under_patched_every_product_is_ours_too():
    model, twin = pair(num_hidden_layers=1)
    with kernels.patched("all") as calls:
        found = step(model)
    assert calls.ours["linear"] == 7 and calls.ours["scaled_dot_product_attention"] == 1
    assert not calls.pytorch
    close(found, step(twin))


def test_gradient_accumulation_in_trainer(tmp_path):
    pytest.importorskip("accelerate")
    samples = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(7) < number, -100)}
        for number, row in enumerate(batch(4, device="cpu"))
    ]

    def train(model, accumulated):
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=4 // accumulated, max_steps=1, optim="sgd",
            gradient_accumulation_steps=accumulated, learning_rate=1.0, max_grad_norm=0,
            per_device_eval_batch_size=4, save_strategy="no", report_to=[], disable_tqdm=True,
            use_cpu=kernels.device().type == "cpu", dataloader_pin_memory=False,
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, train_dataset=samples)
        loss = trainer.train().training_loss
        predicted = torch.tensor(trainer.predict(samples).predictions)
        assert predicted.shape == (4, 7, VOCABULARY)
        return torch.tensor(loss), list(model.parameters()), predicted

    model, twin = pair(num_hidden_layers=1)
    with launched() as launches:
        close(train(model, accumulated=2), train(twin, accumulated=1), 1e-4)
    assert launches


@pytest.mark.parametrize("fuse_first", [True, False])
@pytest.mark.parametrize("on_head", [False, True])
def test_lora(fuse_first, on_head):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            r=2, init_lora_weights=False, task_type="CAUSAL_LM",
            target_modules=["q_proj", "gate_proj", "down_proj", *["lm_head"] * on_head],
            modules_to_save=["post_attention_layernorm"] * on_head,
        )  # fmt: skip
        return peft.get_peft_model(model, config)

    model, twin = decoder(), adapted(decoder())
    if fuse_first:
        kernels.fuse(model)
    model = adapted(model)
    if not fuse_first:
        kernels.fuse(model)
    counts = operators(model)
    assert counts["swiglu"] == 2 and counts["linear_cross_entropy_forward"] == (not on_head)
    close(step(model), step(twin))


class Doubled(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.inner = inner or nn.Identity()

    def forward(self, x):
        return 2 * self.inner(x)


def with_forward_hook(parent, name):
    getattr(parent, name).register_forward_hook(lambda module, inputs, output: 2 * output)


def with_pre_hook(parent, name):
    getattr(parent, name).register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)


def with_backward_hook(parent, name):
    getattr(parent, name).register_full_backward_hook(lambda module, grads, _: (2 * grads[0],))


def with_other_forward(parent, name):
    inner = getattr(parent, name).forward
    getattr(parent, name).forward = wraps(inner)(lambda x: 2 * inner(x))


def inside_a_wrapper(parent, name):
    setattr(parent, name, Doubled(getattr(parent, name)))


@pytest.mark.parametrize("fuse_first", [True, False])
@pytest.mark.parametrize(
    "change",
    [with_forward_hook, with_pre_hook, with_backward_hook, with_other_forward, inside_a_wrapper],
)
def test_it_does_not_fuse_across_a_changed_child(change, fuse_first):
    model, twin = (decoder(num_hidden_layers=1) for _ in range(2))
    if fuse_first:
        kernels.fuse(model)
    for each in (model, twin):
        layer = each.model.layers[0]
        change(each, "lm_head")
        change(layer, "post_attention_layernorm")
        change(layer.mlp, "act_fn")
    if not fuse_first:
        assert kernels.fuse(model).left.keys() >= {"", "model.layers.0", "model.layers.0.mlp"}
    assert operators(model).keys() == {"embedding_forward", "norm_forward", "rope_rotate"}
    close(step(model), step(twin))


@pytest.mark.parametrize("fuse_first", [True, False])
def test_rope_does_not_trust_hooked_tables(fuse_first):
    model, twin = (decoder(num_hidden_layers=1) for _ in range(2))
    if fuse_first:
        kernels.fuse(model)
        model = copy.deepcopy(model)
    for each in (model, twin):
        each.model.rotary_emb.register_forward_hook(
            lambda module, inputs, tables: [t[..., :4].repeat_interleave(2, -1) for t in tables]
        )
    kernels.fuse(model)
    assert "rope_rotate" not in operators(model)
    close(step(model), step(twin))


def test_a_child_with_children_or_a_registered_swap_is_still_called(monkeypatch):
    monkeypatch.setattr(fusing, "_registered", {})
    model = decoder(num_hidden_layers=1)
    model.model.layers[0].mlp.act_fn = nn.Sequential(nn.SiLU())
    norm_class = type(model.model.norm)
    kernels.register_swap(norm_class, lambda _: torch.randn(2, 32))(norm_class.forward)
    left = kernels.fuse(model).left
    assert "act_fn" in left["model.layers.0.mlp"] and "registered" in left["model.layers.0"]


def test_a_norm_with_a_narrower_weight_keeps_its_own_dtype():
    norm = decoder(num_hidden_layers=0).model.norm.bfloat16()
    x = torch.randn(2, 32, device=kernels.device())
    expected = norm(x)
    assert kernels.fuse(norm).swapped and torch.equal(norm(x), expected)


def test_a_hook_for_all_modules_sees_every_call():
    model, twin = pair(num_hidden_layers=1)
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
        for each in (model, twin):
            each(batch(), labels=batch())
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]
    assert operators(model)["swiglu"] == 1


@pytest.mark.parametrize("fuse_first", [True, False])
def test_a_loss_function_of_the_users_is_kept(fuse_first):
    model = decoder(num_hidden_layers=1)
    if fuse_first:
        kernels.fuse(model)
    model.loss_function = lambda logits, **_: logits.sum()
    kernels.fuse(model)
    output = model(batch(), labels=batch())
    assert output.loss == output.logits.sum()


def test_gemmas_look_alikes_are_left():
    model = decoder("Gemma2", final_logit_softcapping=2.0)
    twin, report = copy.deepcopy(model), kernels.fuse(model)
    assert not report.swapped
    assert "changes result 0" in report.left["model.norm"]
    assert "changes result 0" in report.left["model.layers.0.mlp"]
    close(step(model), step(twin))


@pytest.mark.parametrize(
    ("path", "changed"),
    [
        ("model.norm", lambda y: y.clamp(max=1.5)),
        ("model.layers.0.mlp", lambda y: y.clamp(max=50)),
        ("model.layers.0", lambda y: 1.01 * y),
        ("", lambda y: type(y)(loss=y.loss + 1e-4 * y.logits.logsumexp(-1).square().mean())),
    ],
)
def test_a_class_that_was_changed_in_place_fails_the_comparison(path, changed, monkeypatch):
    model = decoder(num_hidden_layers=1)
    cls = type(model.get_submodule(path))
    stock = cls.forward
    monkeypatch.setattr(cls, "forward", wraps(stock)(lambda *a, **k: changed(stock(*a, **k))))
    assert "the swap changes" in kernels.fuse(model).left[path]


def test_another_rotation_is_left_and_other_models_keep_theirs(monkeypatch):
    model, twin = pair(num_hidden_layers=1)
    assert not operators(twin)
    source = sys.modules[type(model).__module__]
    stock = source.apply_rotary_pos_emb
    monkeypatch.setattr(source, "apply_rotary_pos_emb", lambda q, k, c, s: stock(q, k, c, -s))
    assert "the swap changes" in kernels.fuse(twin).left["model.layers.0.self_attn"]


def test_tf32_does_not_spoil_the_comparison():
    torch.set_float32_matmul_precision("medium")
    try:
        assert Counter(kernels.fuse(decoder()).swapped.values()) == SWAPS
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_it_can_come_before_the_weights():
    model, twin = decoder(device="meta"), decoder()
    assert Counter(kernels.fuse(model).swapped.values()) == SWAPS
    model.load_state_dict(twin.state_dict(), assign=True)
    model.model.rotary_emb = twin.model.rotary_emb
    close(model(batch(), labels=batch()).loss, twin(batch(), labels=batch()).loss)


def test_the_package_does_not_import_transformers():
    program = (
        "import sys, torch, op_by_op; op_by_op.fuse(torch.nn.Tanh()); "
        "sys.exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
