# Written by provision. In PowerShell 5.1 or 7: . .provision\activate.ps1, and the same with -Undo to take it back.
& {
    param([string]$Here, [bool]$Undo)
    # Under 'Stop', PowerShell 5.1 can take a program's warning for a failure.
    $ErrorActionPreference = 'Continue'
    $project = Split-Path -Parent $Here
    # Of several stacks, the one that PROVISION_STACK names, or else the one that was installed last.
    $stack, $state = $env:PROVISION_STACK, "$project\.pixi\provision"
    if (-not $stack -and (Test-Path -LiteralPath "$state\stack.txt")) { $stack = Get-Content -LiteralPath "$state\stack.txt" }
    if ($stack -and (Test-Path -LiteralPath "$Here\stacks\$stack")) { $state += "\stacks\$stack" } else { $stack = 'default' }
    $detached = "$state\prefix.txt"
    $places = @(
        # A profile may have activated conda's base since pixi ran, so pixi's mark is looked for first.
        if ($env:PIXI_PROJECT_ROOT -eq $project -and (Test-Path -LiteralPath "$env:CONDA_PREFIX\conda-meta\pixi")) {
            $env:CONDA_PREFIX
        }
        "$project\.pixi\envs\$stack"
        if (Test-Path -LiteralPath $detached) { Get-Content -LiteralPath $detached -Encoding UTF8 -TotalCount 1 }
        if (Test-Path -LiteralPath "$env:CONDA_PREFIX\provision\activation") { $env:CONDA_PREFIX }
        if ($env:PIXI_PROJECT_ROOT -eq $project) { $env:CONDA_PREFIX }
    )
    $prefix = $places | Where-Object { $_ -and (Test-Path -LiteralPath "$_\python.exe") } | Select-Object -First 1
    if (-not $prefix) {
        Write-Warning 'provision: the environment is not installed; run: provision install'
        return
    }
    $task = if ($Undo) { '--undo' } else { "$prefix" }
    $answer = & "$prefix\python.exe" -I -S "$Here\activate.py" ps1 $task
    if (-not $answer) { return }
    foreach ($entry in (ConvertFrom-Json "$answer")) {
        $name, $value = $entry -split '=', 2
        if ($value) {
            Set-Item -LiteralPath "Env:$name" -Value $value
        } elseif (Test-Path -LiteralPath "Env:$name") {
            Remove-Item -LiteralPath "Env:$name"
        }
    }
} $PSScriptRoot ($args -contains '-Undo')
