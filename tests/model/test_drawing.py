import numpy as np

from model.drawing import draw_boxes

BLACK = np.zeros((200, 300, 3), np.uint8)


def test_boxes_are_outlined_in_their_class_colour_on_a_copy():
    boxes = [[20, 50, 80, 150], [110, 50, 170, 150], [200, 50, 260, 150]]
    drawn = np.asarray(draw_boxes(BLACK, boxes, ["cat", "dog", "cat"], [0.9, 0.8, 0.7]))
    first, second, third = (tuple(drawn[100, box[0]]) for box in boxes)
    assert first == third != second
    assert any(first) and any(second)
    assert not drawn[100, 50].any() and not BLACK.any()


def test_a_caption_stays_inside_the_picture():
    drawn = np.asarray(draw_boxes(BLACK, [[295, 0, 300, 100]], ["a long\nname"]))
    assert drawn[5, 260:290].any()


def test_no_boxes_leave_the_picture_as_it_is():
    assert not np.asarray(draw_boxes(BLACK, np.empty((0, 4)), [], [])).any()
