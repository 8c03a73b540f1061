# Faults of TensorRT or Paddle that the suite expects. docs/known-failures.md describes the fields.
# A fault in this project's own code is fixed, never listed.
format: 1
rules:
  - name: rtx-reshape-gridsample-conv
    cases: dcnv2-fp32-dyn_n-nchw-batch1-channels8x8-size7x10-kernel1x1-stride1x1-pad0x0-*-dgroups2-*-lowered
    target: builtin
    checks: accuracy
    versions: {tensorrt-rtx: ">=1.4,<1.7"}
    symptom: mismatch
    reason: >
      TensorRT-RTX computes Reshape, GridSample, Reshape, Conv wrongly when the second Reshape restores the first one's
      input shape. ONNX Runtime gives Paddle's answer for the same graph.
      fixtures/findings/rtx_reshape_gridsample_conv.py shows it in four nodes.
