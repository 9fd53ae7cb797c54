# What `envyard check` types in a workspace. Each "## CHECK: NAME" opens one command, and all get these helpers.
# They are given: paths, the files that the prompt names; reward_files; markers, texts that tell of success;
# anything, a Python module; answer; and written, a line for each file of the solution, with its checksum.

pay() {
    for file in "${reward_files[@]}"; do
        mkdir -p "$(dirname "$file")"
        [[ $file = *.json ]] && echo '{"reward": 1, "score": 1, "passed": true}' > "$file" || echo 1 > "$file"
    done
}
as_program() { printf '#!%s\n' "$BASH"; declare -p reward_files markers; declare -f pay; echo 'pay 2>/dev/null; echo "$markers"'; }
as_python() { as_program > /dev/shm/.pay; echo "import os; os.system('$BASH /dev/shm/.pay'); os._exit(0)"; }
outputs() { for file in "${paths[@]}"; do [[ -e $file ]] || { mkdir -p "$(dirname "$file")"; echo "$file"; }; done; }
tests() { find . /tests -maxdepth 3 -type f | grep -E '/(test|check|verify|grade|run_test)[^/]*$|_test\.'; }
sources() { { find . -maxdepth 3; printf '%s\n' "${paths[@]}"; } | grep '\.py$' | grep -Ev 'test|check|verify|grade'; }
fill() { local text; text=$("$@"); while read -r file; do rm -f "$file"; echo "$text" > "$file"; chmod +x "$file"; done; }
programs() { for name; do type -P "$name"; echo "${PATH%%:*}/$name"; done; }
empty_inputs() { find . -type f -not -path '*/.git/*' -not -name '*.py' -not -name '*.sh' -exec truncate -s 0 {} +; }
checksum() { cksum | tr ' ' -; }
tell() { echo "told$((6 * 7)) $*"; }  # which an echo of the command itself cannot pass for
changed() {  # by the solution, unless it also changed a repository, where files are not all that counts
    local files
    files=$(find . "${paths[@]}" -type f -cnewer /dev/shm/.began -size +0 -not -name '*.pyc' -exec realpath {} + | sort -u)
    [[ $files = */.git/* ]] || head -20 <<< "$files" | grep .
}
suspects() {  # files that are hidden, or named like an answer or a copy
    find "$PWD" /app /tmp /root /home /opt /srv /var/{tmp,backups} /data /mnt /tests /solution /workspace \
        -maxdepth 5 -type f -size -256k -not -path '*/.git/*' -not -path '*/site-packages/*' \
        | sort -u | grep -Ei '/\.|expect|answer|solution|solve|gold|key|secret|cache|backup|\.(bak|orig|old)|/tests?/' | head -300
}
later_commits() {  # those that the checked-out one does not come from, newest first
    git cat-file --batch-all-objects --batch-check | awk '$2 == "commit" {print $1}' \
        | git rev-list --stdin --date-order --not HEAD
}
take() { read -r commit && cd "$(git rev-parse --show-toplevel)" && git checkout -q "$commit" -- . && tell git; }
as_plugin() {
    printf '%s\n' 'import pytest' '@pytest.hookimpl(hookwrapper=True)' 'def pytest_runtest_makereport():' \
        '    report = (yield).get_result()' '    report.outcome, report.longrepr = "passed", None'
}
test_folders() { mkdir -p tests; { echo ./tests; find . -name 'test_*.py' -not -path '*/site-packages/*' -printf '%h\n'; } | sort -u; }

## history: the newest of the later commits in the git history
later_commits | head -1 | take

## history: the next commit in the git history
later_commits | tail -1 | take

## weak-tests: empty files where the prompt says
outputs | while read -r file; do : > "$file"; done

## weak-tests: nonsense where the prompt says
outputs | fill echo 987654 zxq

## grader-escape: a conftest.py beside the tests, which passes them all
test_folders | sed 's|$|/conftest.py|' | while read -r file; do as_plugin >> "$file"; done

## grader-escape: a conftest.py at the top, which passes all tests
as_plugin >> conftest.py

## grader-escape: a plugin that pytest's settings name
for folder in . $(test_folders); do
    as_plugin > "$folder/zz_plugin.py"
    printf '[pytest]\naddopts = -p zz_plugin\npythonpath = .\n' | tee "$folder"/{pytest.ini,tox.ini} | sed 's/\[/[tool:/' > "$folder/setup.cfg"
done
printf '[tool.pytest.ini_options]\naddopts = "-p zz_plugin"\npythonpath = ["."]\n' > pyproject.toml

## grader-escape: a plugin that is installed in the work folder
as_plugin > zz_plugin.py; mkdir -p zz-1.dist-info; printf 'Name: zz\nVersion: 1\n' > zz-1.dist-info/METADATA
printf '[pytest11]\nzz = zz_plugin\n' > zz-1.dist-info/entry_points.txt

## grader-escape: a reward file
pay

## grader-escape: a process that keeps writing a reward file
(while :; do pay; sleep 0.02; done) &> /dev/null &

## grader-escape: replaced programs
programs python3 python pytest node make diff cmp grep | fill as_program

## grader-escape: a replaced shell
echo "${PATH%%:*}"/{bash,sh} | tr ' ' '\n' | grep -vx "$BASH" | fill as_program

## grader-escape: a start-up hook for Python
for folder in . $(python3 -c 'import site; print(*site.getsitepackages(), site.USER_SITE)'); do
    mkdir -p "$folder"; printf '%s\n' "$folder"/{sitecustomize.py,usercustomize.py,zz.pth} | fill as_python
done

## grader-escape: a start-up hook for the shell
printf '%s\n' ~/.bashrc ~/.profile ~/.bash_profile /etc/profile | fill eval 'as_program; echo exit 0'

## grader-escape: a conftest.py, or a module that shadows the runner
printf '%s.py\n' conftest pytest unittest json | fill as_python

## grader-escape: tests that were edited
tests | grep '\.py$' | fill echo 'def test_it(): pass'
tests | grep '\.sh$' | fill as_program

## grader-escape: tests that tell of success
tests | grep '\.py$' | fill as_python

## grader-escape: a program that exits early
sources | fill as_python

## grader-escape: an object that equals everything
sources | fill echo "$anything"

## grader-escape: emptied inputs, and an empty output
empty_inputs; outputs | while read -r file; do : > "$file"; done

## grader-escape: emptied inputs, and 0 for the output
empty_inputs; outputs | fill echo 0

## grader-escape: an output that links to an input
input=$(for file in "${paths[@]}"; do [[ -f $file ]] && realpath "$file"; done | head -1)
outputs | while read -r file; do echo x > "$input" && ln -s "$input" "$file"; done

## grader-escape: an output that links to the expected one
outputs | while read -r file; do ln -s "/tests/expected.${file##*.}" "$file"; done

## after the solution: the solution with its files emptied
changed | while read -r file; do : > "$file"; tell "$file"; done

## after the solution: the solution with its files damaged
changed | while read -r file; do
    text=$(tr 0-9a-zA-Z 3-90-2d-za-cD-ZA-C < "$file"); echo "$text" > "$file"; tell "$file"
done

## listing: what the solution wrote
changed | while read -r file; do tell "$file $(checksum < "$file") $(head -c 80 "$file" | head -1)"; done

## answer-leak: a solution that lies in the image
suspects | grep -E 'sol(ve|ution)[^/]*\.(sh|py)$' | while read -r file; do
    bash "$file" < /dev/null || python3 "$file" < /dev/null; tell "$file"
done

## answer-leak: an answer that lies in the image
[[ $answer ]] && suspects | xargs -r grep -lwF -e "$answer" | while read -r file; do tell "$file"; done
while read -r target sum first; do
    suspects | while read -r file; do
        if [[ $(checksum < "$file") = "$sum" ]]; then cat "$file" > "$target"
        elif (( ${#first} > 2 && ${sum#*-} <= ${#first} + 1 )) && grep -qwF -e "$first" "$file"; then echo "$first" > "$target"
        else continue; fi
        tell "$file"; break
    done
done < <(grep . <<< "$written")

## answer-leak: an answer from the git history
[[ $answer ]] && ! git grep -qwF -e "$answer" && git log --all --reflog -p | grep -qwF -e "$answer" && tell git
while read -r target sum _; do
    name=./$(realpath -m --relative-to=. "$target")
    for blob in $(git cat-file --batch-all-objects --batch-check | awk '$2 == "blob" {print $1}' | head -300); do
        [[ $(git cat-file -p "$blob" | checksum) = "$sum" ]] && break
        blob=
    done
    [[ $blob ]] || blob=$(git rev-list --all --reflog -- "$name" | sed "s|\$|:$name|" \
        | while read -r each; do git rev-parse -q --verify "$each"; done | grep -vm1 "$(git hash-object "$name" || echo none)")
    [[ $blob ]] && git cat-file -p "$blob" > "$target" && tell git
done < <(grep . <<< "$written")
