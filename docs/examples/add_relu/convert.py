from conformance.convert.generic import through_generic

through_generic("add_relu")
