# The steps that Wine cannot run: pixi.exe, Microsoft's compiler, the real vcvarsall.bat and PowerShell 5.1.
name: Windows

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: windows-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    runs-on: windows-2022
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - run: python -m pip install --editable ".[test]"
      - run: python -m pytest

  create:
    name: create with CUDA ${{ matrix.cuda }}
    runs-on: windows-2022
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          # CUDA 11.8 refuses the runner's default toolset, so this one has to take a side-by-side toolset.
          - { cuda: "11.8", toolset: '^14\.[23]', consent: --yes }
          - { cuda: "12.8", toolset: '^14\.4', consent: "" }
          - { cuda: "13.0", toolset: '^14\.4', consent: "" }
    env:
      CUDA: ${{ matrix.cuda }}
      TOOLSET: ${{ matrix.toolset }}
      # The package cache and the project share a drive, so that files are linked and not copied.
      PROJECT: C:\work\demo
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install .
      - name: Create and verify a stack
        run: provision create $env:PROJECT --cuda $env:CUDA --gpu 8.6 ${{ matrix.consent }}
      - name: provision run
        working-directory: ${{ env.PROJECT }}
        run: provision run python -c "import os, re; assert re.match(os.environ['TOOLSET'], os.environ['VCToolsVersion'])"
      - name: cmd.exe, from the x86 developer prompt
        shell: cmd
        working-directory: ${{ env.PROJECT }}
        run: |
          call "%ProgramFiles%\Microsoft Visual Studio\2022\Enterprise\VC\Auxiliary\Build\vcvarsall.bat" x86
          call .provision\activate.bat
          call .provision\activate.bat
          if defined PROVISION_PROBLEM exit /b 1
          nvcc --version | findstr /c:"release %CUDA%" || exit /b 1
          where cl | findstr /i /c:"%VCToolsVersion%\bin\Hostx64\x64" || exit /b 1
          python -c "import os, re; assert re.match(os.environ['TOOLSET'], os.environ['VCToolsVersion'])"
      - name: PowerShell 5.1
        shell: powershell
        working-directory: ${{ env.PROJECT }}
        run: |
          . .\.provision\activate.ps1
          if ($env:PROVISION_PROBLEM -or $env:VCToolsVersion -notmatch $env:TOOLSET) { exit 1 }
          if ((Get-Command cl).Source -notlike "$env:VCToolsInstallDir*") { exit 1 }
          . .\.provision\activate.ps1 -Undo
          if ($env:VCToolsVersion) { exit 1 }
      - name: PowerShell 7
        shell: pwsh
        working-directory: ${{ env.PROJECT }}
        run: |
          . .\.provision\activate.ps1
          if ($env:PROVISION_PROBLEM -or $env:VCToolsVersion -notmatch $env:TOOLSET) { exit 1 }
          if ((Get-Command nvcc).Source -notlike "$env:CUDA_HOME*") { exit 1 }
      - name: CMake and torch's JIT
        working-directory: ${{ env.PROJECT }}
        run: provision verify --full

  embedded:
    name: an embedded Python, as in ComfyUI's portable build
    runs-on: windows-2022
    timeout-minutes: 90
    env:
      EMBEDDED: C:\Comfy UI\python_embeded
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install .
      - name: Unpack it, and give it the index's torch, which on Windows is for the CPU
        run: |
          Invoke-WebRequest https://www.python.org/ftp/python/3.12.10/python-3.12.10-embed-amd64.zip -OutFile python.zip
          Expand-Archive python.zip $env:EMBEDDED
          Add-Content "$env:EMBEDDED\python312._pth" "import site"
          python -m pip --python "$env:EMBEDDED\python.exe" install torch torchvision triton-windows
      - name: Replace torch, and copy the headers that Triton needs
        run: provision fix --python $env:EMBEDDED --gpu 8.6 --yes
      - name: Compile a package, which goes without ninja
        run: provision build --python $env:EMBEDDED --gpu 8.6 --force torch-scatter
      - name: Import it as the application would
        run: |
          & "$env:EMBEDDED\python.exe" -s -c "import torch, torch_scatter; assert torch.version.cuda"
          if ($LASTEXITCODE -or -not (Test-Path "$env:EMBEDDED\Include\Python.h")) { exit 1 }
      - run: provision run --python $env:EMBEDDED --gpu 8.6 pip list
