/* Each command takes the arguments after its name, and returns only if it succeeded. */
#ifndef CLI_COMMANDS_H
#define CLI_COMMANDS_H

void info_command(int argc, char **argv);
void bench_command(int argc, char **argv);
void doctor_command(int argc, char **argv);

#endif
