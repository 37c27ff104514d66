"""Data and inputs as Python has them."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

import deploykit
from deploykit import InputError, Predictor, UsageError
from deploykit.common.bundle.reader import Bundle
from deploykit.common.datasets import python_data
from tests.support import LABELS, PREPROCESSING, tiny_model


class Stream(IterableDataset):
    def __init__(self, pairs):
        self.pairs = pairs

    def __iter__(self):
        return iter(self.pairs)


def refilled(images, labels):
    buffer = torch.empty_like(images[0])
    for image, label in zip(images, labels, strict=True):
        yield buffer.copy_(image), label


FORMS = {
    "pair of tensors": lambda x, y: (x, torch.from_numpy(y)),
    "pair of arrays": lambda x, y: (x.numpy(), y),
    "dataset": lambda x, y: TensorDataset(x, torch.from_numpy(y)),
    "shuffled loader": lambda x, y: DataLoader(TensorDataset(x, torch.from_numpy(y)), 3, shuffle=True),
    "loader without batches": lambda x, y: DataLoader(TensorDataset(x, torch.from_numpy(y)), None),
    "loader of mappings": lambda x, y: DataLoader(
        [{"pixel_values": a, "labels": b} for a, b in zip(x, y, strict=True)], 7
    ),
    "list of batches": lambda x, y: [(x[:25], y[:25]), (x[25:], y[25:])],
    "iterable dataset": lambda x, y: Stream(list(zip(x, y, strict=True))),
    "generator that refills": refilled,
    "names": lambda x, y: (x, [LABELS[index] for index in y]),
    "float labels in a column": lambda x, y: (x, y[:, None].astype(np.float32)),
}


@pytest.mark.parametrize("form", FORMS)
def test_normalised_tensors_score_as_in_pytorch(form, float_bundle, normalised, labels):
    result = deploykit.evaluate(float_bundle, FORMS[form](normalised, labels))
    assert result.count == 40
    assert result.metrics["top1"] == 0.75


def test_images_in_any_form_score_as_their_files(float_bundle, tmp_path, pixels, labels):
    files = [tmp_path / f"{row}.png" for row in range(40)]
    for file, image in zip(files, pixels, strict=True):
        Image.fromarray(image).save(file)
    (tmp_path / "list.txt").write_text("".join(f"{row}.png {label}\n" for row, label in enumerate(labels)))
    wanted = deploykit.evaluate(float_bundle, tmp_path / "list.txt", by_class=True)
    pairs = list(zip(map(str, files), labels, strict=True))
    channels_first = torch.from_numpy(pixels).permute(0, 3, 1, 2)
    pictures = [Image.fromarray(image) for image in pixels]
    for data in (
        pairs,
        DataLoader(pairs, 2),
        (files, labels),
        (pixels, labels),
        (channels_first, labels),
        (pictures, labels),
    ):
        assert deploykit.evaluate(float_bundle, data, by_class=True) == wanted


def test_a_generator_may_close_or_refill_the_pil_image_that_it_yielded(float_bundle, tmp_path, pixels, labels):
    def closing():
        for image, label in zip(pixels, labels, strict=True):
            Image.fromarray(image).save(tmp_path / "a.png")
            with Image.open(tmp_path / "a.png") as picture:
                yield picture, label

    def refilling():
        picture = Image.fromarray(pixels[0])
        for image, label in zip(pixels, labels, strict=True):
            picture.paste(Image.fromarray(image))
            yield picture, label

    wanted = deploykit.evaluate(float_bundle, (pixels, labels), by_class=True)
    assert deploykit.evaluate(float_bundle, refilling(), by_class=True) == wanted
    assert deploykit.evaluate(float_bundle, closing(), by_class=True) == wanted


def test_a_loaders_sampler_chooses_the_inputs(float_bundle, normalised, labels):
    loader = DataLoader(
        TensorDataset(normalised, torch.from_numpy(labels)), 4, sampler=SubsetRandomSampler(range(30, 40))
    )
    result = deploykit.evaluate(float_bundle, loader)
    assert (result.count, result.metrics["top1"]) == (10, 0)


def test_tensors_tell_a_bare_module_its_size_mean_and_deviation(tmp_path, normalised, labels):
    model = tiny_model()
    del model.pretrained_cfg
    full_range = normalised.clone()
    mean, std = torch.tensor(PREPROCESSING.mean), torch.tensor(PREPROCESSING.std)
    full_range[0, :, 0, 0], full_range[0, :, 0, 1] = -mean / std, (1 - mean) / std
    bundle = deploykit.export(
        model, quant="ptq", data=DataLoader(full_range, 8), val=(normalised, labels), keep=0.5, out=tmp_path / "b"
    )
    manifest = Bundle.open(bundle).manifest
    assert (manifest.input.height, manifest.input.width) == (32, 32)
    assert (manifest.preprocessing.mean, manifest.preprocessing.std) == (PREPROCESSING.mean, PREPROCESSING.std)
    assert manifest.accuracy.float_metrics["top1"] == 0.75
    assert manifest.accuracy.overlap == 39 - 8  # one was changed, and eight are held out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, p, y: (torch.from_numpy(p).permute(0, 3, 1, 2) / 255, y), "not normalised with the model's mean"),
        (lambda x, p, y: (torch.from_numpy(p).permute(0, 3, 1, 2).float(), y), "not normalised with the model's mean"),
        (lambda x, p, y: (x * 1.07, y), "not normalised with the model's mean"),
        (lambda x, p, y: (x[..., :30], y), r"a normalised image has shape \(3, 32, 32\)"),
        (lambda x, p, y: (x * torch.nan, y), "NaN"),
        (lambda x, p, y: (x, y[:5]), "40 images and 5 labels"),
        (lambda x, p, y: (x, y + 10), "not a class index"),
        (lambda x, p, y: (x, y + 0.5), "not a class index"),
        (lambda x, p, y: (p.astype(np.int64), y), "give uint8 pixels"),
        (lambda x, p, y: x, "has no labels; pair each"),
        (lambda x, p, y: iter(()), "holds no inputs"),
        (lambda x, p, y: 5, "cannot be a int"),
    ],
)
def test_data_that_does_not_fit_is_refused_with_its_cause(change, message, float_bundle, normalised, pixels, labels):
    with pytest.raises(UsageError, match=message):
        deploykit.evaluate(float_bundle, change(normalised, pixels, labels))


def test_an_endless_stream_is_refused(monkeypatch, float_bundle, pixels):
    monkeypatch.setattr(python_data, "_MAX_INPUTS_OF_UNKNOWN_LENGTH", 100)
    with pytest.raises(UsageError, match="no length and more than 100 inputs"):
        deploykit.evaluate(float_bundle, ((pixels[0], 0) for _ in iter(int, 1)))


def test_a_normalised_tensor_gets_pytorchs_scores(float_bundle, normalised, logits):
    with Predictor(float_bundle) as predictor:
        results = [
            predictor.predict(normalised[0]),
            predictor.predict(normalised[:1]),
            *predictor.predict_many(normalised),
        ]
    wanted = logits.softmax(1).amax(1)[[0, 0, *range(40)]]
    np.testing.assert_allclose([result.predictions[0].score for result in results], wanted, atol=1e-4)


def test_tensors_open_files_and_bgr_arrays_answer_as_the_rgb_array(float_bundle, tmp_path, pixels):
    image = pixels[0]
    Image.fromarray(image).save(tmp_path / "a.png")
    with Predictor(float_bundle) as predictor, (tmp_path / "a.png").open("rb") as file:
        wanted = predictor.predict(image).predictions
        assert predictor.predict(image[..., ::-1]).predictions != wanted
        assert predictor.predict(image[..., ::-1], bgr=True).predictions == wanted
        assert predictor.predict(torch.from_numpy(image).permute(2, 0, 1)).predictions == wanted
        of_file, of_buffer = predictor.predict_many([file, io.BytesIO((tmp_path / "a.png").read_bytes())], bgr=True)
        assert of_file.input == str(tmp_path / "a.png")
        assert of_file.predictions[0].score == pytest.approx(wanted[0].score, abs=1e-5)
        assert of_buffer.predictions == of_file.predictions
        with pytest.raises(InputError, match=r"call seek\(0\)"):
            predictor.predict(file)


def test_a_bad_tensor_or_file_fails_alone(float_bundle, normalised, pixels):
    unnormalised = torch.from_numpy(pixels[0]).permute(2, 0, 1) / 255
    with Predictor(float_bundle) as predictor:
        outcomes = list(predictor.predict_many(iter([unnormalised, io.StringIO("a"), normalised[:2], normalised[0]])))
    assert "not normalised with the model's mean" in outcomes[0].reason
    assert '"rb"' in outcomes[1].reason
    assert "give it to predict_many" in outcomes[2].reason
    assert outcomes[3].predictions
