site_name: jaxmoe
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site opens from the disk, without a server
hooks: [scripts/mkdocs_hooks.py]
theme:
  name: readthedocs
  highlightjs: false  # it would be loaded from the network
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: {noclasses: true}
  - toc: {permalink: true}
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            docstring_section_style: list

nav:
  - README.md
  - docs/tutorial.md
  - Training from the command line:
      - docs/training.md
      - docs/data.md
      - docs/config.md
      - docs/report.md
  - Published models:
      - docs/fine-tuning.md
      - docs/chat.md
      - docs/lora.md
      - docs/generation.md
      - docs/experts.md
      - docs/pruning.md
      - docs/models.md
      - docs/hub.md
      - docs/serving.md
  - Post-training:
      - docs/stages.md
      - docs/post-training.md
      - docs/distillation.md
      - docs/grpo.md
  - The library:
      - docs/library.md
      - docs/routing.md
      - docs/checkpoints.md
      - docs/extending.md
  - Scaling up:
      - docs/parallelism.md
      - docs/sharding.md
      - docs/plan.md
      - docs/sweep.md
      - docs/gpus.md
      - docs/multi-host.md
  - Speed and evidence:
      - docs/performance.md
      - docs/parity.md
      - benchmarks/figures.md
  - Reference:
      - docs/api.md
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
