# Current torch under the maintained forks, which modern-pip.txt adds.
name: mmext-modern
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pytorch=2.10.0
  - torchvision=0.26.0
  - numpy=2.4.6
  - mmcv=2.2.0
  - py-opencv ==4.13.0 headless*
  # Left free, the solver may take a 2020 build, which overwrites the library that GDAL needs.
  - sqlite>=3.45
  - setuptools=80.10.2
  - pip=26.2
  - pycocotools=2.0.11
  - scikit-image=0.26.0
  - scipy=1.17.1
  - terminaltables=3.1.10
  - tqdm=4.70.1
  - rasterio=1.4.4
  - libgdal-jp2openjpeg=3.12.2
  - pyogrio=0.12.1
  - pyproj=3.7.2
  - shapely=2.1.2
  - psutil=7.2.2
  - rich=15.0.0
  - matplotlib-base=3.11.2
  - tensorboard=2.20.0
  - huggingface_hub=1.16.1
  - safetensors=0.8.0
  - s3fs=2026.9.0
  - pytest=9.1.1
  - pytest-timeout=2.4.0
  - pytest-xdist=3.8.0
  - hypothesis=6.170.1
  # An S3 server for the tests.
  - minio-server=2025.01.20.14.49.07
  - pip:
      - hotcoco==1.3.0
      - pyarrow==21.0.0
