site_name: nnet
use_directory_urls: false  # so that site/index.html works without a server
exclude_docs: hooks/

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

hooks:
  - docs/hooks/repository.py
  - docs/hooks/reference.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            show_signature_annotations: true
            separate_signature: true
            show_overloads: false
            heading_level: 3
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.superfences

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Begin: [index.md, tutorial.md, platforms.md, kaldi.md]
  - Run: [words.md, audio.md, streams.md]
  - Adapt and export: [finetuning.md, corpora.md, language-model.md, onnx.md]
  - Train: [training.md, chain.md, training-step.md, mpi.md]
  - Design a network: [xconfig.md, components.md]
  - Make it fast: [devices.md, precision.md, speed.md]
  - Look up: [programs.md, python.md, tables.md, limits.md]
  - Reference:
      - reference/index.md
      - reference/programs.md
      - reference/api.md
      - reference/components.md
      - reference/layers.md
  - Recipes:
      - egs/xor/README.md
      - egs/digits/README.md
      - egs/finetune/README.md
      - egs/adapt/README.md
      - egs/margin_softmax/README.md
      - egs/recurrent/README.md
      - egs/custom_component/README.md
      - egs/benchmark/README.md
      - egs/benchmark/gpu_cost/README.md
  - Change nnet: [CHANGELOG.md, CONTRIBUTING.md, architecture.md, testing.md]
