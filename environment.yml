# From the repository's root:
#   micromamba create -f environment.yml
#   micromamba run -n msi-fill msi-fill --demo
# This has the CPU build of PyTorch. For the diffusion methods, add: pip install ".[diffusion]"
name: msi-fill
channels:
  - conda-forge
dependencies:
  - python=3.12
  - affine>=3
  - click>=8.2
  - dask-core>=2025.1
  - distributed>=2025.1
  - exactextract>=0.2
  - filelock>=3.25
  - jinja2>=3.1
  - libgdal-jp2openjpeg # SAFE products are JPEG 2000, and conda-forge's rasterio comes without it
  - matplotlib-base>=3.9
  - netcdf4>=1.7.2
  - numpy>=2.0
  - pandas>=2.2.2
  - psutil>=5.9.4
  - pyproj>=3.6.1
  - pystac>=1.11
  - pystac-client>=0.8.5
  - pytorch-cpu>=2.6
  - rasterio>=1.4.3
  - requests>=2.32
  - rioxarray>=0.19
  - safetensors>=0.4.3
  - scipy>=1.14
  - threadpoolctl>=3.5
  - torchvision # the build that fits this PyTorch; pip's would not
  - tqdm>=4.66
  - wrapt>=1.17
  - xarray>=2025.3.1
  - zarr>=3.0.8
  - pip
  - pip:
      - .[papers] # with OpenCV, ukis-csmask and ONNX Runtime
