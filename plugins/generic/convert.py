"""The ops that the `plugin` route sends to the generic plugin."""

from conformance.convert.generic import through_generic

through_generic("pad3d", constants={1: "paddings"})
through_generic("gather_nd", more=lambda node: {"depth": node.inputs[1].shape[-1]})
through_generic("yolo_box")
through_generic("unfold")
through_generic("grid_sample")
