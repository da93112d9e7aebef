# The last OpenMMLab releases. `make env` asks for their CUDA builds where there is a driver.
name: mmext-classic
channels:
  - conda-forge
dependencies:
  - python=3.10
  - pytorch=2.1.2
  - numpy=1.26.4
  - mmcv=2.1.0
  - mmdet=3.3.0
  - mmengine=0.10.7
  # `_base_ = 'mmdet::...'` needs pkg_resources, which setuptools 81 drops.
  - setuptools=80.10.2
  - pip=26.2
  - rasterio=1.4.3
  - libgdal-jp2openjpeg=3.10.3
  - pyogrio=0.11.0
  - pyproj=3.7.1
  - shapely=2.1.2
  - psutil=7.2.2
  - rich=15.0.0
  - matplotlib-base=3.10.9
  - tensorboard=2.20.0
  - huggingface_hub=1.16.1
  - s3fs=2026.7.0
  - pytest=9.1.1
  - pytest-timeout=2.4.0
  - pytest-xdist=3.8.0
  - hypothesis=6.152.9
  - ruff=0.16.9
  - mypy=1.20.0
  # An S3 server for the tests.
  - minio-server=2025.01.20.14.49.07
  - pip:
      - hotcoco==1.3.0
      - mmsegmentation==1.2.2
      - ftfy==6.3.1
      - prettytable==3.18.0
      - regex==2026.5.9
      - wcwidth==0.9.7
      - pyarrow==21.0.0
      - safetensors==0.7.0
