"""The scheduler with pictures, on the simulated device. There, a picture's features are token ids of their own."""

import random

import pytest
from msgspec.structs import replace

from engine.scheduler.block_pool import salt_key
from engine.scheduler.encoder_cache import EncoderCache
from engine.scheduler.image import Image, PromptImage
from engine.scheduler.managers.paged import window_blocks
from engine.scheduler.request import Request
from engine.spec.cache_group import FULL
from engine.worker.messages import Submit
from support.simulated import Simulation, expected_output, window

IMAGE, BREAK = 30, 31
LARGEST = 9


def picture(number, features):
    return Image(bytes([number, features]), (features,), (0,), b"")


def features_of(image):
    return [40 + 10 * image.key[0] + index for index in range(image.grid[0])]


def request_of(id_, *parts, run=LARGEST, **fields):
    """`parts` are lists of tokens, and pictures. A break follows each `run` of a picture's tokens."""
    prompt, images = [], []
    for part in parts:
        if isinstance(part, list):
            prompt += part
            continue
        runs = []
        for done in range(0, part.grid[0], run):
            prompt += [BREAK] * bool(done)
            runs.append((len(prompt), min(run, part.grid[0] - done)))
            prompt += [IMAGE] * runs[-1][1]
        images.append(PromptImage(part, runs))
    return Request(id=id_, prompt=prompt, images=images, **{"max_tokens": 3} | fields)


def embedded(tokens, images):
    features = (each for placed in images for each in features_of(placed.image))
    return [next(features) if token == IMAGE else token for token in tokens]


def expected(request):
    return expected_output(replace(request, prompt=embedded(request.prompt, request.images)))


class WithTower(Simulation):
    def __init__(self, size=40, step_features=16, splits_images=True, **options):
        super().__init__(encoder_cache=EncoderCache(size, step_features, splits_images=splits_images), **options)
        self.size, self.step_features, self.splits_images = size, step_features, splits_images
        self.features, self.spans = {}, {}

    def _admit(self, admission):
        super()._admit(admission)
        images = self.scheduler.running[admission.req_index].request.images
        self.texts[admission.req_index] = embedded(self.texts[admission.req_index], images)

    def _execute(self, step):
        self.spans |= {each.req_index: each.images for each in step.admissions}
        assert len(step.encodes) < 2 or sum(len(each.slots) for each in step.encodes) <= self.step_features
        for image, slots in step.encodes:
            assert all(1 <= slot <= self.size for slot in slots)
            self.features.update(zip(slots, features_of(image), strict=True))
        rows = {row.req_index: row._replace(tokens=row.tokens and list(row.tokens)) for row in step.rows}
        for req_index, position, slots in step.image_tokens:
            row = rows[req_index]
            for index, slot in enumerate(slots, position - row.position):
                assert row.tokens[index] == IMAGE
                row.tokens[index] = self.features[slot]
        for row in rows.values():
            end = row.position + row.length
            assert self.splits_images or not any(start < end < stop for start, stop, _ in self.spans[row.req_index])
        return super()._execute(replace(step, rows=list(rows.values())))


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.matrix] * (seed >= 20)) for seed in range(200)])
@pytest.mark.parametrize("splits_images", [True, False])
@pytest.mark.parametrize("windowed", [False, True])
def test_any_traffic_gives_each_request_what_it_gets_alone(seed, splits_images, windowed, monkeypatch):
    monkeypatch.setattr("engine.scheduler.shared_prefix._MIN_SHARED_TOKENS", 1 + seed % 7)
    draw = random.Random(seed)
    block_size = draw.choice([1, 3, 16])
    blocks = {FULL: -(-draw.choice([64, 90, 400]) // block_size)}
    if windowed:
        tokens = draw.choice([2, 7, 16])
        least = window_blocks(tokens + 1 + LARGEST * (not splits_images), block_size)
        blocks[window(tokens)] = least + draw.choice([0, 1, 6, 100])
    sim = WithTower(
        size=LARGEST + draw.choice([0, 4, 60]),
        step_features=draw.choice([1, 12]),
        splits_images=splits_images,
        blocks=blocks,
        block_size=block_size,
        max_num_seqs=draw.randint(1, 8),
        token_budget=draw.choice([2, 5, 64] if splits_images else [LARGEST, 12, 64]),
        prefix_caching=seed % 4 > 0,
        stages=seed % 3 + 1,
        snapshots=draw.choice([0, 3]),
        drafts=draw.choice([0, 0, 3]),
    )
    requests, aborted = [], set()
    for id_ in range(30):
        parts = [[1] * draw.choice([0, 3])]
        for _ in range(draw.randint(0, 3)):
            parts += [picture(draw.randrange(3), draw.choice([1, 4, LARGEST])), [2] * draw.choice([0, 1])]
        fields = {"max_tokens": draw.randint(1, 16), "priority": draw.randint(0, seed % 3)}
        run = 4 if splits_images and seed % 2 else LARGEST
        requests.append(request_of(id_, *parts, [3] * (len(parts) == 1 or draw.randint(0, 4)), run=run, **fields))
        sim.scheduler.add(requests[-1])
        for _ in range(draw.randint(0, 5)):
            sim.tick()
        if draw.random() < 0.15:
            aborted.add(victim := draw.randint(0, id_))
            sim.scheduler.abort(victim)
    sim.run()
    for request in requests:
        output = sim.outputs.get(request.id, [])
        assert output == expected(request)[: len(output) if request.id in aborted else None]


def test_other_pictures_behind_the_same_tokens_share_only_the_text_before():
    sim = WithTower()
    for id_, number in enumerate([0, 1, 0]):
        sim.run(request := request_of(id_, [1] * 6, picture(number, 8), [2] * 7))
        assert sim.outputs[id_] == expected(request)
    assert sim.cached == {0: 0, 1: 4, 2: 20}


def test_a_picture_that_was_just_seen_is_not_encoded_again_except_under_another_salt():
    sim, same = WithTower(size=16), picture(0, 8)
    sim.run(request_of(0, [1], same, [2], same, [3]), request_of(1, [4, 5], same, [6]))
    assert sim.scheduler.stats.encoded_images == 1
    sim.run(request_of(2, [7], same, salt=salt_key("other")))
    assert sim.scheduler.stats.encoded_images == 2
    sim.run(request_of(3, [8], picture(1, 8)), request_of(4, [9], picture(2, 8)), request_of(5, [9, 9], same))
    assert sim.scheduler.stats.encoded_images == 5


@pytest.mark.parametrize("splits_images", [True, False])
def test_a_stream_of_short_requests_does_not_starve_a_long_prompts_picture(splits_images):
    sim = WithTower(size=12, step_features=4, splits_images=splits_images, token_budget=12, max_num_seqs=8, blocks=200)
    sim.scheduler.add(request_of(0, [1] * 20, picture(0, LARGEST), [2] * 20, max_tokens=1))
    for id_ in range(1, 25):
        sim.scheduler.add(request_of(id_, picture(1 + id_ % 9, 4), max_tokens=1, salt=salt_key(str(id_))))
        sim.tick()
    assert 0 in sim.outputs


def test_choices_share_their_pictures_on_the_way_to_the_scheduler():
    first = request_of(0, [1], picture(0, 4))
    other = replace(first, id=2, images=[PromptImage(picture(1, 4), first.images[0].runs)])
    requests = [first, replace(first, id=1), other]
    packed = Submit.pack(requests)
    assert [len(each.images) for each in packed.requests] == [1, 0, 1]
    assert list(packed.unpack()) == requests
