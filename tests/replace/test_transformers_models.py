import copy
import json

import pytest
import torch
from torch.testing import assert_close

from gcu_zoo import InputError, find_sites, replace_activations
from gcu_zoo.replace.replace import activation_parameters

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:this model has activations from gcu-zoo")]


def bert():
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=16
    )
    tokens = torch.tensor([[1, 5, 2], [1, 7, 2]])
    inputs = transformers.BatchEncoding({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)})
    return transformers.BertForSequenceClassification(config).eval(), inputs


def resnet():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic")
    return transformers.ResNetForImageClassification(config).eval(), {
        "pixel_values": torch.rand(2, 3, 16, 16)
    }


def test_a_tokenizers_output_is_an_example():
    assert [site.kind for site in find_sites(*bert())] == ["conv", "conv", "dense"]


@pytest.mark.parametrize("build", [bert, resnet])
@pytest.mark.parametrize(("name", "match"), [("gcu", False), ("gcu", True), ("learnable_gcu", True)])
def test_the_same_call_after_from_pretrained_gives_the_same_logits(build, name, match, tmp_path, recwarn):
    model, inputs = build()
    replace_activations(model, name, example_inputs=inputs, match=match)
    constants = [buffer for key, buffer in model.named_buffers() if key.endswith("matched_constants")]
    with torch.no_grad():  # As training and conversion would.
        for tensor in [*model.parameters(), *constants]:
            tensor += 0.3 * torch.randn_like(tensor)
    assert bool(activation_parameters(model)) == (name != "gcu") and bool(constants) == match
    expected = model(**inputs).logits
    for folder in tmp_path / "first", tmp_path / "second":
        with pytest.warns(UserWarning, match="To load it"):
            copy.deepcopy(model).save_pretrained(folder)
        model = type(model).from_pretrained(folder, transformers_weights=None)
        assert not torch.allclose(model(**inputs).logits, expected)
        recwarn.clear()
        replace_activations(model, name, example_inputs=inputs, match=match)
        assert not recwarn
        assert_close(model(**inputs).logits, expected, rtol=0, atol=0)


@pytest.mark.parametrize("loader", ["AutoModel", "AutoModelForSequenceClassification", "BertModel"])
def test_from_pretrained_alone_fails_and_says_what_to_call(loader, tmp_path):
    model, inputs = bert()
    replace_activations(model, "gcu", example_inputs=inputs, match=True)
    model.save_pretrained(tmp_path)
    way_back = r'transformers_weights=None.*replace_activations\(model, "gcu", .*match=True'
    with pytest.raises(ValueError, match=way_back):
        getattr(transformers, loader).from_pretrained(tmp_path)
    assert getattr(transformers, loader).from_pretrained(tmp_path, transformers_weights=None).config.gcu_zoo


def test_the_base_model_alone_is_restored_too(tmp_path, recwarn):
    model, inputs = bert()
    replace_activations(model, "snake", example_inputs=inputs)
    activation_parameters(model)[0].data += 1
    model.save_pretrained(tmp_path)
    base = transformers.BertModel.from_pretrained(tmp_path, transformers_weights=None)
    replace_activations(base, "snake", example_inputs=inputs)
    assert_close(base(**inputs).last_hidden_state, model.bert(**inputs).last_hidden_state, rtol=0, atol=0)


def test_another_call_is_told_what_was_saved_and_a_damaged_record_is_refused(tmp_path):
    model, inputs = resnet()
    replace_activations(model, "gcu", match=True)
    model.save_pretrained(tmp_path)
    assert not hasattr(model.config, "gcu_zoo")
    with pytest.warns(UserWarning, match="saved with other activations at 3 sites, such as matched gcu"):
        replace_activations(type(model).from_pretrained(tmp_path, transformers_weights=None), "gcu")
    config = json.loads((tmp_path / "config.json").read_text())
    next(iter(config["gcu_zoo"]["activations"].values()))["state"] = "AAAA"
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="config is damaged"):
        replace_activations(
            type(model).from_pretrained(tmp_path, transformers_weights=None), "gcu", match=True
        )
