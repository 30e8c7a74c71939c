site_name: onnxfix
theme: readthedocs
exclude_docs: |
  *.py
  __pycache__/
markdown_extensions: [tables, toc]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start:
      - Repair a model: index.md
      - When the target is not met: refusals.md
  - Where you deploy:
      - ONNX Runtime on the CPU and CUDA: onnxruntime.md
      - CUDA graphs: cuda-graphs.md
      - WebGPU and the browser: webgpu.md
      - TensorRT: tensorrt.md
      - OpenCV: opencv.md
      - OpenVINO: openvino.md
      - Qualcomm's NPU: qnn.md
      - Any other runtime: any-runtime.md
  - Checking the result:
      - Verification: verification.md
      - Float16: float16.md
  - Automating:
      - Python API: api.md
      - Whole zoos: batch.md
      - Reports and CI: reports.md
  - Reference:
      - Targets and exit codes: targets.md
      - Files and limits: files.md
      - The cache: cache.md
      - Opsets: opsets.md
      - Missing and faulty kernels: operators.md
      - Element types and quantized models: types.md
      - Saved optimized models: optimized-models.md
      - NCHWc: nchwc.md
      - Invalid models: invalid-models.md
      - Passes: passes.md
      - Known faults: faults.md
      - Figures: figures.md
  - Contributing:
      - Extending onnxfix: extending.md
