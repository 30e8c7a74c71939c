- id: onnxfix-check
  name: onnxfix check
  description: Fail if an ONNX model does not meet the target. Changes nothing.
  entry: onnxfix check
  language: python
  files: (?i)\.onnx(txt|text|json)?$
  require_serial: true  # one summary, and one import of onnx
