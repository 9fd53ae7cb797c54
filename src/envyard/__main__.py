from envyard.cli import main

main()
