"""Other libraries' private names stay in one file, and each use there does what it says."""

import ast
import importlib
import inspect
import platform
import re
from pathlib import Path

import lightning
import pytest
import torch
import transformers

import hetrlhf
from hetrlhf.runtime import pretrained, private
from hetrlhf.runtime.passes import find_layers

PACKAGE = Path(hetrlhf.__file__).parent
DOCUMENTED = {"_asdict", "_fields", "_replace", "_exit"}  # of named tuples and os: public, despite their look
IDS = torch.tensor([[5, 6, 7]])


def is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_[A-Za-z]\w*", name) and name not in DOCUMENTED


def defined(tree):
    """Functions, classes and variables, and the attributes that are set on `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr if ast.unparse(node.value) == "self" else None


def inherited(classes):
    """What the foreign bases of these classes have. Setting such a name does not make it ours."""
    bases = {base for own in classes for base in own.__mro__ if not base.__module__.startswith("hetrlhf")}
    names = {name for base in bases for name in vars(base)}
    for base in (base for base in bases if base.__module__.startswith(("torch.nn", "torchm", "lightning"))):
        names |= set(re.findall(r"self\.(\w+)", inspect.getsource(base)))
    return names


def foreign_private_names(tree, ours):
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute) and node.attr not in ours:
            names = [node.attr]
        elif isinstance(node, ast.FunctionDef) and node.name not in ours:
            names = [node.name]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) != "get":  # as in getattr
            names = [
                each.value for each in node.args if isinstance(each, ast.Constant) and each.value not in ours
            ]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names]
            names = [part for path in paths if not path.startswith("hetrlhf") for part in path.split(".")]
        yield from (f"{node.lineno}: {name}" for name in names if is_private(name))


def test_no_other_file_uses_a_private_name_of_another_library():
    trees = {path: ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}
    ours, found = {name for tree in trees.values() for name in defined(tree)}, []
    del trees[Path(private.__file__)]
    for path, tree in trees.items():
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        classes = [each for each in vars(importlib.import_module(name)).values() if inspect.isclass(each)]
        theirs = inherited(each for each in classes if each.__module__ == name)
        found += [f"{path.relative_to(PACKAGE)}:{use}" for use in foreign_private_names(tree, ours - theirs)]
    assert found == []


@pytest.mark.parametrize(
    "line",
    [
        "torch._foreach_norm(x)",
        "from torch.utils._pytree import tree_map",
        "from lightning import _logger",
        "import torch._C",
        "setattr(config, '_attn_implementation', x)",
        "self._buffers = {}",
        "def _apply(self): ...",
    ],
)
def test_the_scan_finds_each_way_of_using_one(line):
    tree = ast.parse(f"{line}\nself._own = self._own._replace()")
    assert len(list(foreign_private_names(tree, set(defined(tree)) - inherited([torch.nn.Linear])))) == 1


@pytest.fixture
def model(tiny_model):
    return transformers.AutoModel.from_pretrained(tiny_model())


def test_a_subclass_without_memory_sees_a_cast():
    class Hollow(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
            seen.append(operation)
            return torch.zeros(2, 3, dtype=kwargs["dtype"])

    seen, hollow = [], private.empty_subclass(Hollow, (2, 3), dtype=torch.float32, device="cpu")
    assert (hollow.shape, type(hollow.to(torch.bfloat16)), seen) == ((2, 3), torch.Tensor, [private.CAST])


def test_an_operation_says_whether_it_writes():
    assert private.writes_in_place(torch.ops.aten.add_.Tensor)
    assert not private.writes_in_place(torch.ops.aten.add.Tensor)


@pytest.mark.skipif(platform.system() != "Linux", reason="it reads Linux's list of instructions")
def test_bfloat16_instructions_are_those_that_linux_lists():
    assert private.cpu_multiplies_in_bfloat16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


def test_a_skipped_layer_runs_no_hook_and_comes_back():
    layer, calls = torch.nn.Identity(), []
    layer.register_forward_pre_hook(lambda *_: calls.append("hook"))
    with private.skipped(layer, "stored"):
        assert (layer("input"), calls) == ("stored", [])
    assert (layer("input"), calls) == ("input", ["hook"])


def test_a_config_s_kernels_are_forgotten(tiny_model):
    kernels = {"attn_implementation": "absent", "experts_implementation": "absent"}
    config = transformers.AutoConfig.from_pretrained(tiny_model(), **kernels)
    assert "absent" in vars(config).values()
    private.use_own_kernels(config, "eager")
    assert "absent" not in vars(config).values()
    assert transformers.AutoModel.from_config(config)(IDS, output_attentions=True).attentions


def test_a_pass_attends_by_the_function_named(model):
    def counting(module, query, *_, **__):
        layers.append(module.layer_idx)
        return query.transpose(1, 2), None

    layers = []
    transformers.AttentionInterface.register("counting", counting)
    with private.attending_by(model.config, "counting"):
        model(IDS)
    model(IDS)
    assert layers == [0, 1, 2, 3]


def test_an_architecture_does_not_depend_on_its_folder(model, tmp_path):
    model.config.save_pretrained(tmp_path)
    moved = transformers.AutoConfig.from_pretrained(tmp_path)
    assert moved.to_dict() != model.config.to_dict()
    assert private.architecture(moved) == private.architecture(model.config)


def test_loading_reads_weights_by_the_function_given(tiny_model, model):
    with private.reading_weights_by(lambda stored, device=None, dtype=None: 2 * stored[...]):
        doubled = transformers.AutoModel.from_pretrained(tiny_model())
    again = transformers.AutoModel.from_pretrained(tiny_model())
    for found, factor in ((doubled, 2), (again, 1)):
        torch.testing.assert_close(found.embed_tokens.weight, factor * model.embed_tokens.weight)


def test_an_adapter_is_switched_on_and_the_others_go_on_training(model):
    pretrained.freeze(model, find_layers(model), 0.75, lora_rank=2, adapters=2)
    layer, states, name = model.layers[-1].mlp.up_proj, torch.ones(32), pretrained.adapter_name(1)
    torch.nn.init.ones_(layer.lora_B[name].weight)
    private.activate_adapters(layer, [name])
    torch.testing.assert_close(layer(states), (layer.weight + layer.get_delta_weight(name)) @ states)
    assert all(weight.requires_grad for weight in layer.lora_A.parameters())


@pytest.mark.parametrize(("name", "spawns"), [("ddp_spawn", True), ("ddp_fork", True), ("ddp", False)])
def test_spawned_ranks_are_told_from_launched_ones(name, spawns):
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=name, barebones=True)
    assert private.spawns_ranks(trainer.strategy) == spawns
