"""Training's parts against torchvision's, given the same weights and the same samples."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F
from torchvision.models.detection._utils import Matcher as TheirMatcher
from torchvision.ops import box_iou

from model import IGNORED, Learner, Recipe, Targets, Transform, matcher, roi_heads, rpn
from model.sampler import Sampler
from tests.support.oracle import scene, small_twins

PROPOSALS, SAMPLES = 60, 24
THEIR_NAMES = ("loss_objectness", "loss_rpn_box_reg", "loss_classifier", "loss_box_reg")


def random_boxes(count, generator=None):
    corners = torch.rand(count, 2, generator=generator) * 70
    return torch.cat([corners, corners + 4 + torch.rand(count, 2, generator=generator) * 50], 1)


def as_targets(truths):
    length = max(1, *(len(truth["boxes"]) for truth in truths))
    boxes = [F.pad(t["boxes"], (0, 0, 0, length - len(t["boxes"]))) for t in truths]
    classes = [F.pad(t["labels"], (0, length - len(t["labels"]))) for t in truths]
    return Targets(torch.stack(boxes), torch.stack(classes), torch.arange(len(truths)))


def give_our_samples(theirs, targets):
    """Make torchvision label the candidates itself, and draw among them as we do."""

    def drawn_by(sampler, padded_to=None):
        def draw(all_labels):
            masks = []
            for labels, classes, seed in zip(all_labels, *targets[1:], strict=True):
                position = torch.arange(len(labels))
                length = len(labels)
                if padded_to:  # our truths come after padded proposals
                    proposals = length - int((classes > 0).sum())
                    position[proposals:] += padded_to - proposals
                    length = padded_to + len(classes)
                ours = torch.full([length], IGNORED).index_put([position], labels.long())
                index, chosen = sampler(ours[None], seed[None])
                chosen = torch.full([length], IGNORED).index_put([index[0]], chosen[0])[position]
                masks.append((chosen > 0, chosen == 0))
            return zip(*masks, strict=True)

        return draw

    theirs.rpn.fg_bg_sampler = drawn_by(rpn.SAMPLER)
    theirs.roi_heads.fg_bg_sampler = drawn_by(Sampler(count=SAMPLES, object_share=0.25), PROPOSALS)
    theirs.rpn._pre_nms_top_n["training"] = theirs.rpn._post_nms_top_n["training"] = PROPOSALS


def plain_in_double(start):
    model = start.build()
    for part in (model.backbone, model.rpn.head, model.roi_heads.box_head):
        part.double()
    return model


def as_trained(start):
    return Learner(start, Recipe(learning_rate=0, steps=1), device="cpu", precision="fp32").model


# Rounding to fp32, if only of the RoIs, flips a few ReLUs of a deep stack: that is about 1%.
@pytest.mark.parametrize(
    ("name", "objects", "build", "tolerance"),
    [
        ("fasterrcnn_resnet18_fpn", (9, 0), plain_in_double, 1e-4),
        ("fasterrcnn_resnet50_fpn_v2", (4,), plain_in_double, 3e-2),
        ("fasterrcnn_resnet18_fpn", (9, 0), as_trained, 3e-2),
        ("fasterrcnn_mobilenet_v3_large_fpn", (3,), as_trained, 1e-2),
        ("fasterrcnn_tiny", (0, 0), as_trained, 2e-3),
        ("fasterrcnn_tiny", (2, 12), as_trained, 2e-3),
    ],
)
def test_losses_and_gradients_equal_torchvisions(name, objects, build, tolerance):
    theirs, start = small_twins(name)
    preset = replace(start.preset, rpn_training_proposals=PROPOSALS, head_samples=SAMPLES)
    ours = build(replace(start, preset=preset))
    dtype = ours.rpn.head.cls_logits.weight.dtype
    images = [scene(128, 150, seed) for seed in range(len(objects))]
    truths = [{"boxes": random_boxes(n), "labels": torch.randint(1, 4, [n])} for n in objects]
    batch, targets = Transform(128, 192).batch(images), as_targets(truths)
    batch = batch._replace(pixels=batch.pixels.to(dtype))
    losses = torch.stack(ours.losses(batch, targets)).mean(1)
    losses.sum().backward()

    give_our_samples(theirs.to(dtype).train(), targets)
    for layer in theirs.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.eval()
    theirs.transform.normalize = lambda image: image  # so that both see the very same pixels
    pixels = list(batch.pixels[:, :128, :150].permute(0, 3, 1, 2))
    expected = theirs(pixels, [truth | {"boxes": truth["boxes"].to(dtype)} for truth in truths])
    sum(expected.values()).backward()

    expected = torch.stack([expected[name].float() for name in THEIR_NAMES])
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-6)
    trained = {key: value for key, value in ours.named_parameters() if value.requires_grad}
    assert any(key.startswith("backbone") for key in trained)
    for key, parameter in trained.items():
        wanted = theirs.get_parameter(key).grad
        allowed = 1e-6 if dtype == torch.float64 and key.startswith("rpn") else tolerance
        assert (parameter.grad - wanted).norm() <= allowed * wanted.norm() + 1e-9, key


@pytest.mark.parametrize("ours", [rpn.MATCHER, roi_heads.MATCHER])
@pytest.mark.parametrize("seed", range(5))
def test_matches_equal_torchvisions_when_truths_come_in_chunks(ours, seed, monkeypatch):
    monkeypatch.setattr(matcher, "_PAIRS_AT_ONCE", 1000)
    generator = torch.Generator().manual_seed(seed)
    candidates, boxes = ((random_boxes(n, generator) / 4).round() for n in (300, 20))  # with ties
    targets = Targets(boxes[None], torch.arange(1, 21)[None], torch.zeros(1))
    theirs = TheirMatcher(ours.object_from, ours.background_below, ours.keep_best)
    expected = theirs(box_iou(boxes, candidates)) + 1  # their -1 and -2 are our 0 and -1
    assert ours(candidates[None], targets).classes[0].tolist() == expected.tolist()


def test_candidates_in_a_crowd_are_ignored_unless_they_match_an_object():
    boxes = torch.tensor([[[0.0, 0, 100, 100], [10, 10, 30, 30]]])
    candidates = [[10.0, 10, 30, 31], [50, 50, 70, 70], [0, 0, 100, 100], [95, 95, 150, 150]]
    targets = Targets(boxes, torch.tensor([[IGNORED, 2]]), torch.zeros(1))
    found = roi_heads.MATCHER(torch.tensor([candidates]), targets)
    assert found.classes.tolist() == [[2, IGNORED, IGNORED, 0]]


def test_three_thousand_boxes_take_bounded_memory():
    targets = Targets(random_boxes(3000)[None], torch.ones(1, 3000).long(), torch.zeros(1))
    with torch.profiler.profile(profile_memory=True) as profile:
        found = rpn.MATCHER(random_boxes(20_000)[None], targets)
    assert (found.classes == 1).sum() >= 2000
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 100e6  # not 240 MB


@pytest.mark.parametrize(
    ("objects", "background", "expected"),
    [(50, 50, (4, 12)), (2, 50, (2, 14)), (50, 3, (4, 3)), (0, 0, (0, 0)), (3, 2, (3, 2))],
)
def test_samples_are_balanced(objects, background, expected):
    classes = torch.tensor([[IGNORED] * 5 + [2] * objects + [0] * background])
    index, chosen = Sampler(count=16, object_share=0.25)(classes, torch.tensor([7]))
    assert ((chosen == 2).sum(), (chosen == 0).sum()) == expected
    assert index.unique().numel() == index.numel()
    assert ((classes.gather(1, index) == chosen) | (chosen == IGNORED)).all()


def test_samples_are_uniform_and_depend_only_on_the_images_seed():
    sampler, classes = Sampler(count=10, object_share=0.5), torch.zeros(4000, 50).long()
    index = sampler(classes, torch.arange(4000)).positions
    assert (index.flatten().bincount() - 800).abs().max() < 100  # four standard deviations
    assert torch.equal(sampler(classes[:1], torch.tensor([17])).positions[0], index[17])
