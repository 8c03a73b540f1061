"""The overlap of boxes that are given by four corners, as those of a detector of rotated objects are."""

from conformance.convert.graph import Extent
from conformance.convert.ops.reduction import reduce
from conformance.convert.term import Term

_NEXT = [1, 2, 3, 0]


def rotated_overlaps(boxes: Term, count: Extent) -> Term:
    """Return the intersection over union of each convex box with each later one. The axes are image, class and box.

    The outline of an intersection is the parts of either box's edges that lie in the other. Its area is a sum over
    those parts, which needs no order among them.
    """
    x, y = (boxes.then("Gather", list(range(start, 8, 2)), axis=3) for start in (0, 1))
    centre_x, centre_y = (reduce("Mean", each, [3]) for each in (x, y))
    x, y = x - centre_x, y - centre_y  # small numbers keep their digits
    dx, dy = (each.then("Gather", _NEXT, axis=3) - each for each in (x, y))
    turns = reduce("Sum", x * dy - y * dx, [3])
    areas, sign = turns.then("Abs").reshape(0, 0, 0) / 2, turns.then("Sign")

    # From here on, the axes after the class are the box, the other box, the box's edge and the other's edge.
    def own(each: Term) -> Term:
        return each.then("Unsqueeze", [3, 5])

    def other(each: Term) -> Term:
        return each.then("Unsqueeze", [2, 4])

    ranks = boxes.graph.range(count).to("int32")
    is_earlier = ranks.reshape(-1, 1, 1, 1) < ranks.reshape(-1, 1, 1)
    apart_x, apart_y = own(centre_x) - other(centre_x), own(centre_y) - other(centre_y)
    depth = (other(dx) * (apart_y + own(y) - other(y)) - other(dy) * (apart_x + own(x) - other(x))) * other(sign)
    slope = (other(dx) * own(dy) - other(dy) * own(dx)) * other(sign)
    is_parallel = slope.equals(0)
    crossing = -depth / slope.where(~is_parallel, 1)
    start = reduce("Max", crossing.where(slope > 0, 0), [5]).at_least(0)
    end = reduce("Min", crossing.where(slope < 0, 1), [5]).at_most(1)
    # An edge that both boxes have counts once, and not at all if they lie on its two sides.
    agrees = (own(dx) * other(dx) + own(dy) * other(dy)) * own(sign) * other(sign) > 0
    is_outside = is_parallel & ((depth < 0) | (depth.equals(0) & ~(is_earlier & agrees)))
    shares = (end - start).at_least(0) * (1 - reduce("Max", is_outside.to("float32"), [5]))
    swept = (own(x) + apart_x / 2) * own(dy) - (own(y) + apart_y / 2) * own(dx)
    halves = reduce("Sum", shares * swept * own(sign), [4, 5], keep=False) / 2
    shared = halves + halves.then("Transpose", perm=[0, 1, 3, 2])
    first, second = areas.then("Unsqueeze", [3]), areas.then("Unsqueeze", [2])
    counts = (ranks.reshape(-1, 1) < ranks) & (first * second > 0)
    return (shared / (first + second - shared)).where(counts, 0)
