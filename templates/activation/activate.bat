@rem Written by provision. In cmd.exe: call .provision\activate.bat, and the same with --undo to take it back.
@rem No line holds a path within parentheses, where the one in "Program Files (x86)" would end the block.
@if not defined TEMP set "TEMP=%LOCALAPPDATA%\Temp"
@rem Without this, Wine's endlocal returns to the folder of the last pushd.
@cd .
@setlocal EnableExtensions DisableDelayedExpansion
@set "_provision_prefix="
@for %%i in ("%~dp0..") do @set "_provision_project=%%~fi"
@rem Of several stacks, the one that PROVISION_STACK names, or else the one that was installed last.
@set "_provision_state=%_provision_project%\.pixi\provision"
@set "_provision_stack=%PROVISION_STACK%"
@if not defined _provision_stack if exist "%_provision_state%\stack.txt" set /p _provision_stack=<"%_provision_state%\stack.txt"
@if not defined _provision_stack set "_provision_stack=default"
@if not exist "%~dp0stacks\%_provision_stack%" set "_provision_stack=default"
@if not "%_provision_stack%"=="default" set "_provision_state=%_provision_state%\stacks\%_provision_stack%"
@rem A start-up file may have activated conda's base since pixi ran, so pixi's mark is looked for first.
@if /i "%PIXI_PROJECT_ROOT%"=="%_provision_project%" if exist "%CONDA_PREFIX%\conda-meta\pixi" set "_provision_prefix=%CONDA_PREFIX%"
@if not exist "%_provision_prefix%\conda-meta" set "_provision_prefix=%_provision_project%\.pixi\envs\%_provision_stack%"
@if not exist "%_provision_prefix%\conda-meta" if exist "%_provision_state%\prefix.txt" call :detached
@if not exist "%_provision_prefix%\conda-meta" if exist "%CONDA_PREFIX%\provision\activation" set "_provision_prefix=%CONDA_PREFIX%"
@if not exist "%_provision_prefix%\conda-meta" if /i "%PIXI_PROJECT_ROOT%"=="%_provision_project%" set "_provision_prefix=%CONDA_PREFIX%"
@if not exist "%_provision_prefix%\python.exe" goto missing
@set "_provision_task=%_provision_prefix%"
@if /i "%~1"=="--undo" set "_provision_task=--undo"
@rem Python's exit code names the folder in which it has left the commands. Reading its output would run AutoRun scripts.
@set "ERRORLEVEL="
@"%_provision_prefix%\python.exe" -I -S "%~dp0activate.py" bat "%_provision_task%"
@endlocal & set "_provision_number=%ERRORLEVEL%"
@if exist "%TEMP%\provision-%_provision_number%\apply.bat" call "%%TEMP%%\provision-%_provision_number%\apply.bat"
@if exist "%TEMP%\provision-%_provision_number%\apply.bat" rmdir /s /q "%TEMP%\provision-%_provision_number%"
@set "_provision_number="
@ver >nul
@goto :eof

:missing
@echo provision: the environment is not installed; run: provision install 1>&2
@endlocal
@goto :eof

:detached
@rem The file is UTF-8, so a path that is not ASCII needs that code page for a moment.
@set /p _provision_prefix=<"%_provision_state%\prefix.txt"
@if exist "%_provision_prefix%\conda-meta" goto :eof
@for /f "tokens=2 delims=:." %%i in ('chcp') do @set "_provision_page=%%i"
@chcp 65001 >nul
@for /f "usebackq delims=" %%i in ("%_provision_state%\prefix.txt") do @set "_provision_prefix=%%i"
@chcp %_provision_page% >nul
@goto :eof
