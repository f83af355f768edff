site_name: posemb
site_description: A JAX/Flax laboratory for length extrapolation
strict: true
use_directory_urls: false # so that the site also works as local files
exclude_docs: generate/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the site fetches nothing
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, toc.integrate]
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            docstring_options: { returns_multiple_items: false, returns_named_value: false }
            docstring_section_style: list
            filters: # the second hides members that only posemb itself uses
              - "!^_"
              - "!^(hooks|kernel_forms|reach|causal_pairs|default_for|control_for|series|built_in)$"
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Experiments:
          - guides/config.md
          - guides/own-data.md
          - guides/large-corpora.md
          - guides/mixtures.md
          - guides/compare-methods.md
          - guides/ladders.md
          - guides/extend-context.md
          - guides/stages.md
          - guides/long-rows.md
          - guides/published-model.md
          - guides/benchmarks.md
          - guides/tasks.md
          - guides/encoder-decoder.md
          - guides/resume.md
          - guides/generate.md
          - guides/wandb.md
      - Your own ideas:
          - guides/write-a-method.md
          - guides/hybrids.md
          - guides/write-an-evaluator.md
          - guides/write-an-optimiser.md
          - guides/own-model.md
          - guides/score-a-model.md
      - Hardware:
          - guides/gpu.md
          - guides/slurm.md
          - guides/tpu.md
  - Explanations:
      - explanations/reading-a-curve.md
      - explanations/controls.md
      - explanations/intervals.md
      - explanations/methods.md
      - explanations/checks.md
      - explanations/performance.md
      - architecture.md
      - explanations/glossary.md
  - Reference:
      - Commands: reference/commands.md
      - Config keys: reference/config.md
      - Methods: reference/methods.md
      - reference/python.md
      - reference/data.md
      - reference/tasks.md
      - reference/model.md
      - reference/evaluation.md
      - reference/published-models.md
      - reference/backends.md
      - reference/files.md
