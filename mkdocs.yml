site_name: tensor_engine
site_description: Out-of-core sparse tensors on NumPy, zarr and dask
theme:
  name: readthedocs
  highlightjs: false
nav:
  - Getting started:
      - index.md
      - coming-from.md
  - Tutorials:
      - cells.md
      - events.md
      - observations.md
      - networks.md
  - Computing:
      - operations.md
      - labels.md
      - stored-tensors.md
      - along-an-axis.md
      - decompositions.md
      - graphs.md
  - Data in and out:
      - files.md
      - tables.md
      - sampling.md
      - main-job.md
      - training.md
  - Running:
      - memory.md
      - clusters.md
      - resume.md
  - Reference:
      - api.md
      - command-line.md
      - performance.md
      - format.md
      - architecture.md
markdown_extensions:
  - pymdownx.snippets:
      base_path: [examples]
      check_paths: true
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options:
              warnings: false
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
